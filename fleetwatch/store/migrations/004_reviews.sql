-- Control state. A row is a mark, a note or both, under the id that its run had then.
create table review_marks (
    seq bigint not null,
    run_id varchar not null,
    "at" timestamp not null,
    "by" varchar not null,
    mark varchar,
    note varchar
);
create sequence review_seq;
