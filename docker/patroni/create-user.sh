#!/bin/sh
# Patroni runs this once, on the first primary, before there is a standby to wait for.
exec psql "$1" --set ON_ERROR_STOP=1 <<'SQL'
\getenv password HANMQ_DB_PASSWORD
SET synchronous_commit = local;
CREATE USER hanmq PASSWORD :'password';
CREATE DATABASE hanmq OWNER hanmq;
SQL
