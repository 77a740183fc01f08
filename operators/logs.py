"""rollmill's loggers, which are silent until a program listens."""

import logging

logging.getLogger("rollmill").addHandler(logging.NullHandler())


def logger_for(module: str) -> logging.Logger:
    return logging.getLogger(module)
