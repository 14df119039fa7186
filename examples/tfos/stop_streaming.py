"""Stops a streaming program: `stop_streaming.py HOST PORT`, with the driver's STREAMFIT_TOKEN in the environment."""

import sys

from tensorflowonspark import reservation

if __name__ == "__main__":
    client = reservation.Client((sys.argv[1], int(sys.argv[2])))
    client.request_stop()
    client.close()
