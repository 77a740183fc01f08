"""Jobs: each plans plain data, runs operators through the runtime, and commits."""
