"""The second engine: events and derived rows in ClickHouse. docs/clickhouse.md explains the design."""
