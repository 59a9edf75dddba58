FROM postgres:17
RUN apt-get update \
 && apt-get install -y --no-install-recommends patroni python3-etcd \
 && rm -rf /var/lib/apt/lists/*
COPY patroni.yml create-user.sh /etc/hanmq/
USER postgres
STOPSIGNAL SIGTERM
ENTRYPOINT ["patroni", "/etc/hanmq/patroni.yml"]
