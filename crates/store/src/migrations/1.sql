-- Columns named for a type in rows/ hold it as JSON. Instants are microseconds since the Unix epoch.

CREATE TABLE counters (next_job INTEGER NOT NULL, next_grant INTEGER NOT NULL) STRICT;
INSERT INTO counters VALUES (1, 1);

-- `term` rises with each takeover. With failover, `journal` names the one that the store follows, as far as `position`.
-- `has_pods` says that its jobs are those of Kubernetes mode.
CREATE TABLE standing (term INTEGER NOT NULL, journal TEXT, position INTEGER NOT NULL, has_pods INTEGER NOT NULL) STRICT;
INSERT INTO standing VALUES (0, NULL, 0, FALSE);

-- The key that signs tasks' tokens, and the manager's own certificate with its key, in PEM.
CREATE TABLE secrets (signing_key BLOB NOT NULL, identity TEXT) STRICT;
INSERT INTO secrets VALUES (randomblob(32), NULL);

-- `digest` is the SHA-256 of the secret, which is not kept. A token's id is how that begins.
CREATE TABLE tokens (digest TEXT PRIMARY KEY, token TEXT NOT NULL) STRICT, WITHOUT ROWID;

CREATE TABLE audit (number INTEGER PRIMARY KEY, at INTEGER NOT NULL, user TEXT NOT NULL, action TEXT NOT NULL) STRICT;

-- The answers to writes that came with an idempotency key, oldest first. `digest` is that of the request.
CREATE TABLE replies (key TEXT NOT NULL UNIQUE, digest BLOB NOT NULL, at INTEGER NOT NULL, reply TEXT NOT NULL) STRICT;

CREATE TABLE made_groups (name TEXT PRIMARY KEY) STRICT, WITHOUT ROWID;

-- Decayed use as of `at`, and the rate at which it then grew. `kind` is group, own or user.
CREATE TABLE past_use (
    group_name TEXT NOT NULL,
    kind TEXT NOT NULL,
    user TEXT NOT NULL,
    seconds REAL NOT NULL,
    at INTEGER NOT NULL,
    rate REAL NOT NULL,
    PRIMARY KEY (group_name, kind, user)
) STRICT, WITHOUT ROWID;

CREATE TABLE nodes (id INTEGER PRIMARY KEY, node TEXT NOT NULL) STRICT;

-- What changes as a job runs, apart from what does not, so that an update rewrites little.
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    user TEXT NOT NULL,
    group_name TEXT NOT NULL,
    state TEXT NOT NULL,
    progress TEXT NOT NULL,
    ended INTEGER,
    has_output INTEGER NOT NULL,
    -- The job that it is a step within.
    within INTEGER,
    name TEXT NOT NULL,
    -- When it was submitted, if its tasks' waits count from then.
    queued INTEGER
) STRICT;
CREATE INDEX steps ON jobs (within) WHERE within IS NOT NULL;
CREATE INDEX jobs_by_end ON jobs (has_output, ended) WHERE ended IS NOT NULL;
CREATE INDEX jobs_by_state ON jobs (state);

CREATE TABLE submissions (job INTEGER PRIMARY KEY, facts TEXT NOT NULL, environment BLOB NOT NULL, lines INTEGER) STRICT;
CREATE INDEX submissions_by_environment ON submissions (environment);

-- The lines of a submission come in parts, before it does. Until then, and once it has gone, their list is loose.
CREATE TABLE lines (list INTEGER NOT NULL, first INTEGER NOT NULL, text TEXT NOT NULL, UNIQUE (list, first)) STRICT;
CREATE TABLE loose_lists (list INTEGER PRIMARY KEY, since INTEGER NOT NULL) STRICT;

-- A user's jobs mostly share one environment. Its entries are each followed by a NUL.
CREATE TABLE environments (digest BLOB PRIMARY KEY, entries BLOB NOT NULL) STRICT;

CREATE TABLE grants (id INTEGER PRIMARY KEY, grant TEXT NOT NULL) STRICT;

-- What outside job managers ask for, and what they are told. A job's events count from 1.
CREATE TABLE requests (job INTEGER, part INTEGER, request TEXT NOT NULL, PRIMARY KEY (job, part)) STRICT, WITHOUT ROWID;
CREATE TABLE events (job INTEGER, number INTEGER, event TEXT NOT NULL, PRIMARY KEY (job, number)) STRICT, WITHOUT ROWID;

-- Only attempts that have ended. Waiting tasks are a count in `jobs`, and running ones are in `grants`.
CREATE TABLE attempts (
    job INTEGER NOT NULL,
    position INTEGER NOT NULL,
    attempt INTEGER NOT NULL,
    node INTEGER NOT NULL,
    started INTEGER NOT NULL,
    ended INTEGER NOT NULL,
    state TEXT NOT NULL,
    outcome TEXT NOT NULL,
    -- The frames themselves if short, or else the length of the file on the node.
    output ANY,
    cpu_seconds REAL NOT NULL,
    peak_memory INTEGER NOT NULL,
    output_cut INTEGER NOT NULL,
    -- What its grant had. A step's has nothing of its own.
    cpu INTEGER NOT NULL,
    mem INTEGER NOT NULL,
    gpu INTEGER NOT NULL,
    PRIMARY KEY (job, position, attempt)
) STRICT, WITHOUT ROWID;

-- Accounting: see ledger.rs. Each commit adds its attempts to `unposted`, in MessagePack, and the rest follow from that.
CREATE TABLE unposted (id INTEGER PRIMARY KEY, spans BLOB NOT NULL) STRICT;
CREATE TABLE accounts (id INTEGER PRIMARY KEY, group_name TEXT NOT NULL, user TEXT NOT NULL, UNIQUE (group_name, user)) STRICT;
-- `width` and `start` are seconds. `entry` is an `Entry` and `sums` are `Sums`, in MessagePack.
CREATE TABLE ledger (width INTEGER, start INTEGER, account INTEGER, entry BLOB NOT NULL, PRIMARY KEY (width, start, account)) STRICT, WITHOUT ROWID;
CREATE TABLE ledger_start (second INTEGER NOT NULL) STRICT;
INSERT INTO ledger_start VALUES (0);
CREATE TABLE job_usage (job INTEGER PRIMARY KEY, account INTEGER NOT NULL, started INTEGER NOT NULL, ended INTEGER NOT NULL, sums BLOB NOT NULL) STRICT;

-- Running totals of demand, quota and held: see readings.rs.
CREATE TABLE readings (at INTEGER PRIMARY KEY, groups BLOB NOT NULL, users BLOB NOT NULL) STRICT;
