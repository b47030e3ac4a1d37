-- The record.

-- Its text was erased, so its labels no longer count as another run's.
alter table run_rows add column erased boolean default false;

-- Control state.

-- What an erasure has taken from the runs, until it is out of control state too.
create table erasure_words (salt varchar not null, words varchar not null);
