-- Control state: the price table that was downloaded last.
create table price_downloads ("at" timestamp not null, prices blob not null);
