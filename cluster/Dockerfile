# docker build -f cluster/Dockerfile -t registry.example.com/rollmill:0.2.0 .
#
# One image for the head and the workers. Add your simulators and policy libraries below rollmill.
# PyAV's wheel bundles x264 and x265, so the image holds GPL code: mind that before you publish it.
FROM python:3.12-slim

# KubeRay's health probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY rollmill /src/rollmill
COPY operators /src/operators
COPY pipelines /src/pipelines
RUN pip install --no-cache-dir --constraint /src/constraints.txt "/src[cluster]" && rm -rf /src

RUN useradd --create-home --uid 1000 rollmill
USER 1000
WORKDIR /home/rollmill
COPY cluster/jobs jobs
ENV RAY_USAGE_STATS_ENABLED=0
CMD ["rollmill", "--help"]
