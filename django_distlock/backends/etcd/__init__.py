"""Locks in etcd, through gRPC and the etcd3 package's description of its API."""

from django_distlock.backends.etcd.backend import EtcdBackend

__all__ = ["EtcdBackend"]
