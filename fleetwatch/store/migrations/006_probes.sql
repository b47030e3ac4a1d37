create table probes (id varchar primary key, ended_at timestamp, probe varchar not null);

-- One row: each agent's last question to the gate.
create table gate_asks (asks varchar not null);
insert into gate_asks values ('[]');
