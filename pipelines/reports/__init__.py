"""Each job's report: a plain dict, whose fields are declared here with their meanings. Nothing heavy is imported."""
