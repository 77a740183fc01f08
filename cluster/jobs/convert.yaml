# SOURCE=s3://lab/uploads CORPUS=s3://lab/corpus rollmill run cluster/jobs/convert.yaml
corpus: ${CORPUS}
convert:
  sources:
    - ${SOURCE}
    # - path: s3://public-bucket/bridge
    #   name: bridge
    #   source_options: {anon: true}
  on_error: ${ON_ERROR:-stop}
