alter table run_rows add column attempt integer;
alter table run_rows add column review_minutes double;

-- A month's figures as they were first given, so that late records cannot change what finance was told.
create table statements (key varchar primary key, statement varchar not null);
