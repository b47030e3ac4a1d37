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

create table channel_rows (
    name varchar primary key,
    delivered_at timestamp,
    failed_at timestamp,
    error varchar,
    dropped bigint not null default 0
);

insert into counters select 'outbox_cursor', coalesce(max(seq), 0) from alert_changes;
