# CORPUS=s3://lab/corpus rollmill run cluster/jobs/collect.yaml
#
# Your own environment and policy go in modules beside this file, which travel to the cluster with it.
corpus: ${CORPUS}
collect:
  env: ${ENVIRONMENT:-CartPole-v1}
  episodes: ${EPISODES:-100000}
  seed: 0
  gpus_per_worker: ${GPUS_PER_WORKER:-0}
  # policy: my_policy:load
  # checkpoint: s3://lab/models/policy.pt
