CREATE SEQUENCE IF NOT EXISTS distlock_tokens CACHE 1;
CREATE TABLE IF NOT EXISTS distlock_ceiling (id int PRIMARY KEY CHECK (id = 1), ceiling bigint NOT NULL);
CREATE UNLOGGED TABLE IF NOT EXISTS distlock_live (id int PRIMARY KEY CHECK (id = 1), ceiling bigint NOT NULL);
CREATE TABLE IF NOT EXISTS distlock_rows (key bigint PRIMARY KEY);
CREATE TABLE IF NOT EXISTS distlock_results (prefix bytea, key bytea, token bigint NOT NULL, expires timestamptz NOT NULL, value bytea NOT NULL, PRIMARY KEY (prefix, key));
CREATE INDEX IF NOT EXISTS distlock_results_expires ON distlock_results (expires);
