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
