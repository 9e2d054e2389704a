apiVersion: v1
kind: Service
metadata:
  name: foredraft-router
spec:
  selector:
    app.kubernetes.io/name: foredraft-router
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: foredraft-router
spec:
  # Routers do not share what they know of the replicas' caches.
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: foredraft-router
  template:
    metadata:
      labels:
        app.kubernetes.io/name: foredraft-router
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: router
          image: foredraft-router
          args:
            - --worker-urls
            - http://foredraft-0.foredraft:8000
            - http://foredraft-1.foredraft:8000
          env:
            - name: FOREDRAFT_API_KEY
              valueFrom:
                secretKeyRef:
                  name: foredraft
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          # It listens only once the replicas are ready, which may take a download.
          startupProbe:
            exec:
              command: [python3, /opt/router/probe.py, "8000"]
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 720
          livenessProbe:
            exec:
              command: [python3, /opt/router/probe.py, "8000"]
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
