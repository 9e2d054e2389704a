"""Mixed requests from many clients on generated models, through loads, restarts and kills.

python -m benchmarks.soak --requests 100000

Each answer must equal the one that its question got alone, so text from another request shows,
whether it crossed in a stream or in a cache. Exits with 1 if any request ended wrongly.
"""
