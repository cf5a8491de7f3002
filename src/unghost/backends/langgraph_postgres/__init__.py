"""LangGraph's PostgresStore, with its standbys: `langgraph+postgresql://USER@HOST:PORT/DATABASE`."""

from unghost.backends.langgraph_postgres.adapter import LangGraphPostgres
from unghost.backends.langgraph_postgres.options import parse
from unghost.backends.urls import Location


def connect(location: Location) -> LangGraphPostgres:
    return LangGraphPostgres(parse(location))
