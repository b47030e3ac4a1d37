-- The record.

-- When the server stored it, and how it came: `otlp`, `file`, or `bulk` for a file among many runs.
alter table events add column received_at timestamp;
alter table events add column route varchar;

-- Derived from events, settings and claims.

alter table run_rows add column claim_id varchar;
alter table run_rows add column stand_in_cost_usd double;
alter table run_rows add column server_placed_at timestamp;
alter table run_rows add column server_last_event_at timestamp;
alter table run_rows add column server_settled_at timestamp;
alter table run_rows add column clock_skew_s double;
alter table run_rows add column undated_history boolean default false;
alter table run_rows add column self_reported boolean default false;

-- Control state.

create table claims (
    id varchar not null,
    "at" timestamp not null,
    agent varchar,
    ticket varchar,
    state varchar not null,
    ended_at timestamp,
    claim varchar not null using compression zstd
);
