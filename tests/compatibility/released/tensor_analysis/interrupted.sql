BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v3.2.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'repotool-v1-23055b4bc59df2bd409b-1');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MAXIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_user_attributes" VALUES(1,1,'profiles','[{"settings": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 0, "preferred": []}}, "costs": {"sleepy": {"rows": [1.0, 6.0, 7.222222222222222], "milliseconds": [20.811365955897433, 20.946320735384614, 20.957768829629625]}}, "busy": {"sleepy": 0.9892975101935744}, "overhead_ms": {"sleepy": 1.242906829609339}, "idle_ms": 21.41557200002353, "jitter": 0.09001304425785649, "peak_rps": 344.6083541112261}]');
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT, 
	intermediate_value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'sleepy/placement',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["1xdefault"]}}');
INSERT INTO "trial_params" VALUES(2,1,'sleepy/max_batch',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["off", "8"]}}');
INSERT INTO "trial_params" VALUES(3,1,'sleepy/delay_us',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["0", "3000", "10000", "30000", "60000"]}}');
INSERT INTO "trial_params" VALUES(4,1,'sleepy/preferred',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["none", "4", "2,4"]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_system_attributes" VALUES(1,1,'fixed_params','{"sleepy/placement": "1xdefault", "sleepy/max_batch": "off", "sleepy/delay_us": "0", "sleepy/preferred": "none"}');
INSERT INTO "trial_system_attributes" VALUES(2,2,'fixed_params','{"sleepy/placement": "1xdefault", "sleepy/max_batch": "8", "sleepy/delay_us": "0", "sleepy/preferred": "none"}');
INSERT INTO "trial_system_attributes" VALUES(3,3,'fixed_params','{"sleepy/placement": "1xdefault", "sleepy/max_batch": "8", "sleepy/delay_us": "60000", "sleepy/preferred": "none"}');
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_user_attributes" VALUES(1,1,'candidate','{"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": false, "delay_us": 0, "preferred": []}}');
INSERT INTO "trial_user_attributes" VALUES(2,1,'origin','"yours"');
INSERT INTO "trial_user_attributes" VALUES(3,2,'candidate','{"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 0, "preferred": []}}');
INSERT INTO "trial_user_attributes" VALUES(4,2,'origin','"simulator"');
INSERT INTO "trial_user_attributes" VALUES(5,3,'candidate','{"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 60000, "preferred": []}}');
INSERT INTO "trial_user_attributes" VALUES(6,3,'origin','"simulator"');
INSERT INTO "trial_user_attributes" VALUES(7,1,'claim','{"worker": ["host", 6808], "time": 1798319331.1851099, "candidate": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": false, "delay_us": 0, "preferred": []}}}');
INSERT INTO "trial_user_attributes" VALUES(8,1,'trial','{"number": 0, "origin": "yours", "settings": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": false, "delay_us": 0, "preferred": []}}, "runs": [{"samples": 17, "latency_ms": {"p50": 41.004849279707436, "p90": 78.91155405373478, "p95": 79.98974473089501, "p99": 83.29324384057725, "mean": 46.57885818387843, "max": 84.11911861799781}, "interval_ms": {"p50": null, "p90": null, "p95": null, "p99": null}, "likely_below_ms": {"p50": null, "p90": null, "p95": null, "p99": null}, "offered_rps": 40.0, "concurrency": null, "throughput_rps": 34.0, "duration_s": 0.5, "elapsed_s": 0.6866669629999933, "errors": 0, "error_messages": {}, "overloaded": false, "generator": {"processes": 1, "cpu_share": 0.017379161239892263, "lag_p95_ms": 0.30022682545427637, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 17, "latency_ms": {"p50": 41.004849279707436, "p90": 78.91155405373478, "p95": 79.98974473089501, "p99": 83.29324384057725, "mean": 46.57885818387843, "max": 84.11911861799781}, "interval_ms": {"p50": null, "p90": null, "p95": null, "p99": null}, "likely_below_ms": {"p50": null, "p90": null, "p95": null, "p99": null}}}, "server": {"sleepy": {"requests": 25, "mean_batch_size": 1.0, "queue_ms": 27.07474788, "input_ms": 0.12677932, "compute_ms": 20.54650324, "output_ms": 0.023922080000000002, "total_ms": 48.020796479999994, "batches": {"1": {"executions": 25, "mean_ms": 20.69720464}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.5529999999999999, "inconclusive": ["Too few samples: the run has 17, and p50 needs 20, p95 needs 200, p99 needs 1,000."]}, {"samples": 31, "latency_ms": {"p50": 222.01122513415802, "p90": 251.82979580253263, "p95": 268.6067167124691, "p99": 273.26221327073154, "mean": 213.66845107425053, "max": 274.50654243548956}, "interval_ms": {"p50": [179.41977977025834, 300.80598026683555], "p90": null, "p95": null, "p99": null}, "likely_below_ms": {"p50": 258.50526681543704, "p90": null, "p95": null, "p99": null}, "offered_rps": 64.0, "concurrency": null, "throughput_rps": 48.0, "duration_s": 0.5, "elapsed_s": 0.8664310569999998, "errors": 0, "error_messages": {}, "overloaded": false, "generator": {"processes": 1, "cpu_share": 0.018791696173388005, "lag_p95_ms": 0.11215765767020046, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 31, "latency_ms": {"p50": 222.01122513415802, "p90": 251.82979580253263, "p95": 268.6067167124691, "p99": 273.26221327073154, "mean": 213.66845107425053, "max": 274.50654243548956}, "interval_ms": {"p50": [179.41977977025834, 300.80598026683555], "p90": null, "p95": null, "p99": null}, "likely_below_ms": {"p50": 258.50526681543704, "p90": null, "p95": null, "p99": null}}}, "server": {"sleepy": {"requests": 40, "mean_batch_size": 1.0, "queue_ms": 156.6834215, "input_ms": 0.0870682, "compute_ms": 20.540749175000002, "output_ms": 0.022533474999999997, "total_ms": 177.604070375, "batches": {"1": {"executions": 40, "mean_ms": 20.650350850000002}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.534, "inconclusive": ["Too few samples: the run has 31, and p95 needs 200, p99 needs 1,000."]}], "simulated_rate_rps": 42.41972880928714, "interpolated_rate_rps": 48.68984486993586, "max_rate_rps": 64.0, "throughput_rps": 48.0, "p95_ms": 268.6067167124691, "mean_batch_size": 1.0, "gpu_memory_mib": null, "failure": null, "excluded": null, "limits": null, "stream": null, "interpolation_error": 0.22609132417406705, "undisturbed_rate_rps": 52.9223151069818}');
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT, 
	value_type VARCHAR(7) NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,4.86898448699358610269e+01,'FINITE');
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-26 21:08:51.151954','2026-12-26 21:08:53.565163');
INSERT INTO "trials" VALUES(2,1,1,'WAITING',NULL,NULL);
INSERT INTO "trials" VALUES(3,2,1,'WAITING',NULL,NULL);
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'5.1.0');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
CREATE INDEX ix_trials_study_id ON trials (study_id);
COMMIT;
