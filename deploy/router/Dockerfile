FROM python:3.12-slim-bookworm
RUN pip install --no-cache-dir vllm-router==0.1.17
COPY start.py probe.py /opt/router/
USER 10001:10001
EXPOSE 8000 29000
HEALTHCHECK --interval=15s --timeout=10s --start-period=30m \
    CMD ["python3", "/opt/router/probe.py", "8000"]
ENTRYPOINT ["python3", "/opt/router/start.py", "--host=0.0.0.0", "--port=8000"]
