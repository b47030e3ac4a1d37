-- The record.


-- Derived from events and settings.


-- Control state.

select 1;
