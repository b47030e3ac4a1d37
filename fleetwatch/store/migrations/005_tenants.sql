-- The record.

-- Whose record a tombstone keeps out: a hash of its runs' tenant.
-- With none, as before format 4, it holds for every sender.
alter table tombstones add column tenant_key bigint;

-- Derived from events.

-- `bound`: its tenant's token sent some of it. A `sent_` column is null unless another owner has that id.
alter table run_rows add column bound boolean default false;
alter table run_rows add column sent_run_id varchar;
alter table run_rows add column sent_session_id varchar;
alter table run_rows add column sent_ticket_id varchar;

alter table outcome_rows add column tenant varchar;
alter table outcome_rows add column bound boolean default false;
alter table outcome_rows add column sent_run_id varchar;
alter table outcome_rows add column sent_ticket_id varchar;
