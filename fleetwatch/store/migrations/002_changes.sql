-- Derived from events and settings. The outcomes that changes give are in outcome_rows, under the scope -1.

create table change_rows (scope bigint not null, sighting varchar not null);

-- A row for each key by which a ticket may find the delivery.
create table delivery_rows (id varchar not null, key varchar not null, delivery varchar not null);

-- Control state.

create table cursors (name varchar primary key, cursor varchar not null);
