import time
from pathlib import Path


def train_on_order(cluster, rows, path):
    """Trains an epoch whenever the file says "train", and then removes it, so that another side can run between."""
    order = Path(path)
    while True:
        while not order.exists():
            time.sleep(0.01)
        if order.read_text() != "train":
            break
        cluster.train(rows, 1)
        order.unlink()
    order.unlink()
    cluster.shutdown()
