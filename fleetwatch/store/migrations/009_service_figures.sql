alter table run_rows add column worker varchar;
alter table run_rows add column tools_given varchar[];
alter table run_rows add column fallbacks varchar[] default [];
alter table run_rows add column escape_hatches varchar[] default [];
alter table run_rows add column score_sums map(varchar, double) default map {};
alter table run_rows add column score_counts map(varchar, bigint) default map {};
