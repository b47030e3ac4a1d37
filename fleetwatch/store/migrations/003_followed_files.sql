-- How far `serve --watch` has read each file. Losing it costs only a second reading.

create table followed_files (path varchar primary key, place varchar not null);
