# From the repository's root: docker build -f deploy/kubernetes/Dockerfile -t streamfit .
FROM python:3.11-slim-bookworm

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends openjdk-17-jre-headless procps tini \
    && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY streaming /src/streaming
COPY connectors /src/connectors
RUN pip install --no-cache-dir --constraint /src/constraints.txt /src \
    && ln -s /usr/local/lib/python3.11/site-packages/pyspark /opt/spark \
    && useradd --uid 185 --create-home spark \
    && install -d -o spark /work /state

COPY --chmod=755 deploy/kubernetes/entrypoint.sh /opt/entrypoint.sh
COPY deploy/kubernetes/driver.py /opt/streamfit/driver.py
# Put your own builders and transforms here.
COPY examples/clicks/produce.py /opt/job/

ENV SPARK_HOME=/opt/spark PYSPARK_PYTHON=python3
USER 185
WORKDIR /work
ENTRYPOINT ["/usr/bin/tini", "-s", "--", "/opt/entrypoint.sh"]
