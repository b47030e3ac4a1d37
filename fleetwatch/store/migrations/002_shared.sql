alter table run_rows add column findings varchar[] default [];
alter table run_rows add column cannot_tell varchar[] default [];
alter table run_rows add column error_fingerprint varchar;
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

create table audit_log (seq bigint not null, "at" timestamp not null, entry varchar not null);
create sequence audit_seq;

create table alert_changes (seq bigint not null, kind varchar not null, alert varchar not null);
create sequence alert_change_seq;
