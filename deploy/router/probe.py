"""The router's health check. Even its probes want the key."""

import os
import sys
from http.client import HTTPConnection

key = os.environ["FOREDRAFT_API_KEY"].split(",")[0].strip()
connection = HTTPConnection("127.0.0.1", int(sys.argv[1]))
connection.request("GET", "/liveness", headers={"Authorization": f"Bearer {key}"})
sys.exit(connection.getresponse().status != 200)
