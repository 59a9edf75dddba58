# Three brokers on PostgreSQL under Patroni, with three etcd members:
#   export HANMQ_TOKEN=... HANMQ_DB_PASSWORD=... HANMQ_DB_ADMIN_PASSWORD=...
#   docker compose -f docker/cluster.yaml up
# On one machine this shows the shape. In production, give each numbered set a machine of its own.
name: hanmq-cluster

x-etcd: &etcd
  image: quay.io/coreos/etcd:v3.5.21
  networks: [database]
  restart: unless-stopped
x-etcd-environment: &etcd-environment
  ETCD_DATA_DIR: /data
  ETCD_INITIAL_CLUSTER: etcd1=http://etcd1:2380,etcd2=http://etcd2:2380,etcd3=http://etcd3:2380
  ETCD_LISTEN_PEER_URLS: http://0.0.0.0:2380
  ETCD_LISTEN_CLIENT_URLS: http://0.0.0.0:2379
  ETCD_AUTO_COMPACTION_RETENTION: "1"

x-postgres: &postgres
  build: patroni
  networks: [database]
  depends_on: [etcd1, etcd2, etcd3]
  restart: unless-stopped
x-postgres-environment: &postgres-environment
  PATRONI_ETCD3_HOSTS: etcd1:2379,etcd2:2379,etcd3:2379
  PATRONI_SUPERUSER_PASSWORD: ${HANMQ_DB_ADMIN_PASSWORD:?choose a password for the database's superuser}
  PATRONI_REPLICATION_PASSWORD: ${HANMQ_DB_ADMIN_PASSWORD}
  PATRONI_RESTAPI_USERNAME: patroni
  PATRONI_RESTAPI_PASSWORD: ${HANMQ_DB_ADMIN_PASSWORD}
  HANMQ_DB_PASSWORD: ${HANMQ_DB_PASSWORD:?choose a password for the brokers' database user}

x-broker: &broker
  build: ..
  networks: [database, default]
  depends_on: [postgres1, postgres2, postgres3]
  restart: unless-stopped
  environment:
    HANMQ_TOKEN: ${HANMQ_TOKEN:?choose an admin token}
    HANMQ_STORAGE: postgresql://hanmq@postgres1,postgres2,postgres3/hanmq
    PGPASSWORD: ${HANMQ_DB_PASSWORD}

services:
  etcd1:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: etcd1
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd1:2380
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd1:2379
    volumes: ["etcd1:/data"]
  etcd2:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: etcd2
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd2:2380
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd2:2379
    volumes: ["etcd2:/data"]
  etcd3:
    <<: *etcd
    environment:
      <<: *etcd-environment
      ETCD_NAME: etcd3
      ETCD_INITIAL_ADVERTISE_PEER_URLS: http://etcd3:2380
      ETCD_ADVERTISE_CLIENT_URLS: http://etcd3:2379
    volumes: ["etcd3:/data"]

  postgres1:
    <<: *postgres
    environment:
      <<: *postgres-environment
      PATRONI_NAME: postgres1
      PATRONI_POSTGRESQL_CONNECT_ADDRESS: postgres1:5432
      PATRONI_RESTAPI_CONNECT_ADDRESS: postgres1:8008
    volumes: ["postgres1:/var/lib/postgresql/data"]
  postgres2:
    <<: *postgres
    environment:
      <<: *postgres-environment
      PATRONI_NAME: postgres2
      PATRONI_POSTGRESQL_CONNECT_ADDRESS: postgres2:5432
      PATRONI_RESTAPI_CONNECT_ADDRESS: postgres2:8008
    volumes: ["postgres2:/var/lib/postgresql/data"]
  postgres3:
    <<: *postgres
    environment:
      <<: *postgres-environment
      PATRONI_NAME: postgres3
      PATRONI_POSTGRESQL_CONNECT_ADDRESS: postgres3:5432
      PATRONI_RESTAPI_CONNECT_ADDRESS: postgres3:8008
    volumes: ["postgres3:/var/lib/postgresql/data"]

  broker1:
    <<: *broker
    hostname: broker1
    ports: ["127.0.0.1:9993:9993"]
  broker2:
    <<: *broker
    hostname: broker2
    ports: ["127.0.0.1:9994:9993"]
  broker3:
    <<: *broker
    hostname: broker3
    ports: ["127.0.0.1:9995:9993"]

networks:
  database:
    internal: true

volumes:
  etcd1:
  etcd2:
  etcd3:
  postgres1:
  postgres2:
  postgres3:
