create table snoozes (id varchar primary key, expires_at timestamp not null, snooze varchar not null);
