# SOURCE=s3://lab/uploads CORPUS=s3://lab/corpus rollmill run cluster/jobs/nightly.yaml
#
# Takes in what is new, compacts it, checks it, and only then deletes what is no longer needed.
# What the time limit cuts off is done the next night.
corpus: ${CORPUS}
time_limit: 6h
steps:
  - convert:
      source: ${SOURCE}
      on_error: skip
  - optimize
  - verify
  # - tag: {name: "nightly-{date}", keep: 7}
  - gc:
      older_than: 7d
