"""The rules of routing and queueing. No sockets, disk, threads or clock."""
