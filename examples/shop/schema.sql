-- Sent as one query, this is one transaction. Shops that start together take turns.
SELECT pg_advisory_xact_lock(hashtext('shop schema'), 0);

-- A real shop would have CHECK (remaining >= 0) and UNIQUE (coupon, buyer) under
-- every strategy. This one has no such net, so each strategy stands on its own.
DO $$ BEGIN
	-- CREATE INDEX IF NOT EXISTS would lock the table against a shop that is selling.
	IF to_regclass('shop_orders') IS NULL THEN
		CREATE TABLE shop_coupons (name text PRIMARY KEY, stock int NOT NULL, remaining int NOT NULL);
		CREATE TABLE shop_orders (coupon text NOT NULL, buyer text NOT NULL, optimistic bool NOT NULL DEFAULT false);
		CREATE INDEX ON shop_orders (coupon, buyer);
		CREATE UNIQUE INDEX ON shop_orders (coupon, buyer) WHERE optimistic;
	END IF;
END $$;
