-- The name that was given when the sign-in link was made.
alter table sign_ins add column link_maker varchar;
