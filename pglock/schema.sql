CREATE SEQUENCE IF NOT EXISTS distlock_tokens CACHE 1;
CREATE TABLE IF NOT EXISTS distlock_ceiling (id int PRIMARY KEY CHECK (id = 1), ceiling bigint NOT NULL);
CREATE UNLOGGED TABLE IF NOT EXISTS distlock_live (id int PRIMARY KEY CHECK (id = 1), ceiling bigint NOT NULL);
CREATE TABLE IF NOT EXISTS distlock_rows (key bigint PRIMARY KEY);
