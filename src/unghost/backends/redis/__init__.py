"""Redis, with its replicas: `redis://HOST:PORT/DATABASE`."""

from unghost.backends.redis.adapter import connect

__all__ = ["connect"]
