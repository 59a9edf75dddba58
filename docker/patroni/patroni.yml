scope: hanmq
restapi:
  listen: 0.0.0.0:8008
bootstrap:
  dcs:
    # Together these make a commit wait for a standby, even while there is none.
    synchronous_mode: true
    synchronous_mode_strict: true
    ttl: 20
    loop_wait: 2
    retry_timeout: 5
    postgresql:
      use_pg_rewind: true
      parameters:
        max_wal_size: 4GB
  initdb: [data-checksums, encoding: UTF8]
  post_bootstrap: /etc/hanmq/create-user.sh
postgresql:
  listen: 0.0.0.0:5432
  data_dir: /var/lib/postgresql/data/hanmq
  pgpass: /tmp/pgpass
  authentication:
    superuser: {username: postgres}
    replication: {username: replicator}
  pg_hba:
    - local all all peer
    - host all all all scram-sha-256
    - host replication replicator all scram-sha-256
