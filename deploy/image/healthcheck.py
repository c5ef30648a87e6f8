"""Exit with 0 if this container's server is ready. It imports little, since it runs often."""

import http.client
import os
import sys

connection = http.client.HTTPConnection("127.0.0.1", int(os.getenv("CTRSERVE_PORT") or 8000), 3)
connection.request("GET", "/readyz")
sys.exit(connection.getresponse().status != 200)
