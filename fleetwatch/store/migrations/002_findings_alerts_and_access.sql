-- The record.

alter table events add column expired boolean default false;

-- Hashes of what was sealed. A key with `is_scope` covers that session, trace or run up to `until`.
create table tombstones (
    key bigint not null,
    seal bigint not null,
    is_scope boolean not null,
    until timestamp not null,
    erased boolean not null
);

-- The last batch that each sweep saw, which dates the records whose own time cannot be believed.
create table sweeps (batch bigint not null, "at" timestamp not null);

-- Derived from events and settings.

alter table run_rows add column findings varchar[] default [];
alter table run_rows add column cannot_tell varchar[] default [];
alter table run_rows add column error_fingerprint varchar;
alter table run_rows add column worker varchar;
alter table run_rows add column tools_given varchar[];
alter table run_rows add column fallbacks varchar[] default [];
alter table run_rows add column escape_hatches varchar[] default [];
alter table run_rows add column score_sums map(varchar, double) default map {};
alter table run_rows add column score_counts map(varchar, bigint) default map {};
alter table run_rows add column attempt integer;
alter table run_rows add column review_minutes double;

alter table step_rows add column call_key bigint;
alter table step_rows add column result_key bigint;
alter table step_rows add column output_chars bigint;

create table finding_rows (
    run_id varchar not null,
    scope bigint not null,
    kind varchar not null,
    tell varchar not null,
    fix varchar not null,
    steps integer[] not null
);

-- Control state.

create table audit_log (seq bigint not null, "at" timestamp not null, entry varchar not null);
create sequence audit_seq;

create table alert_changes (seq bigint not null, kind varchar not null, alert varchar not null);
create sequence alert_change_seq;

create table snoozes (id varchar primary key, expires_at timestamp not null, snooze varchar not null);

create table probes (id varchar primary key, ended_at timestamp, probe varchar not null);

-- One row: each agent's last question to the gate.
create table gate_asks (asks varchar not null);
insert into gate_asks values ('[]');

create table outbox (
    seq bigint not null,
    channel varchar not null,
    subject varchar not null,
    alert_id varchar not null,
    kind varchar not null,
    message varchar not null,
    state varchar not null,
    attempts integer not null,
    error varchar,
    queued_at timestamp not null,
    due_at timestamp not null
);
create sequence outbox_seq;
insert into counters values ('outbox_cursor', 0);

create table channel_rows (
    name varchar primary key,
    delivered_at timestamp,
    failed_at timestamp,
    error varchar,
    dropped bigint not null default 0
);

-- A row is a mark, a note or both, under the id that its run had then.
create table review_marks (
    seq bigint not null,
    run_id varchar not null,
    "at" timestamp not null,
    "by" varchar not null,
    mark varchar,
    note varchar
);
create sequence review_seq;

-- A month's figures as they were first given, so that late records cannot change what finance was told.
create table statements (key varchar primary key, statement varchar not null);

create table tokens (hash varchar not null, token varchar not null);

create table sign_ins (hash varchar not null, token_key varchar not null, expires_at timestamp not null);
