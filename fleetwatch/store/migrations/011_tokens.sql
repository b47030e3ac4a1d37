create table tokens (hash varchar not null, token varchar not null);
create table sign_ins (hash varchar not null, token_key varchar not null, expires_at timestamp not null);
