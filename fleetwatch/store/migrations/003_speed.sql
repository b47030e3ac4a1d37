-- The record.

-- What loading each file came to. `key` is a hash of its path; `quotes`: the receipt holds words of the file's.
create table loaded_files (key varchar not null, receipt varchar not null, quotes boolean not null);


-- Derived from events and settings.


-- Control state.

