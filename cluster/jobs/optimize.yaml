# CORPUS=s3://lab/corpus rollmill run cluster/jobs/optimize.yaml
corpus: ${CORPUS}
steps:
  - optimize:
      shard_size: 256MB
  - verify
