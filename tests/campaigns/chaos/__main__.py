"""`make chaos`."""

import argparse
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

from streamfit.cli.session import spark_session
from tests.campaigns.chaos.campaign import Servers, run_campaign
from tests.campaigns.chaos.faults import Fault, draw
from tests.campaigns.chaos.life import run_life
from tests.campaigns.chaos.subject import PHASES
from tests.services import Hdfs, Kafka, Standalone

SOURCES = ("files", "kafka", "labels")
READER = {"spark.master": "local[1]", "spark.ui.enabled": "false", "spark.driver.bindAddress": "127.0.0.1"}


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.campaigns.chaos")
    parser.add_argument("--faults", type=int, default=50, help="for each source")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--source", choices=SOURCES, action="append")
    return parser.parse_args()


def report(hits):
    counts = Counter(hits)
    print(f"\n{len(hits)} faults\n\n| Fault | {' | '.join(PHASES)} |\n|{'---|' * (len(PHASES) + 1)}")
    for target, action in sorted({(hit.target, hit.action) for hit in hits}):
        cells = (str(counts[Fault(action, target, phase)]) for phase in PHASES)
        print(f"| {action} {target} | {' | '.join(cells)} |")


def main():
    options = parse_options()
    folder = Path(tempfile.mkdtemp(prefix="streamfit-chaos-"))
    print(f"Logs are in {folder}, and stay there if the campaign fails.", flush=True)
    hits = []
    with (
        Standalone(folder, cores=4) as standalone,  # room for a frozen driver's executors and its successor's
        Hdfs(folder / "hdfs") as hdfs,
        Kafka(folder / "kafka") as kafka,
        spark_session(READER, verbose=False) as spark,
    ):
        servers = Servers(standalone, hdfs, kafka)
        for source in options.source or SOURCES:
            random = Random(f"{options.seed} {source}")
            faults = draw(random, options.faults, source)
            if faults:
                hits += run_campaign(spark, servers, folder / source, source, faults, random)
            if source != "labels":
                run_life(spark, servers, folder / f"{source}-life", source, random)
    if hits:
        report(hits)
    shutil.rmtree(folder)


main()
