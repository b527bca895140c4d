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
INSERT INTO "study_user_attributes" VALUES(2,1,'finished','true');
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
INSERT INTO "trial_params" VALUES(5,2,'sleepy/placement',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["1xdefault"]}}');
INSERT INTO "trial_params" VALUES(6,2,'sleepy/max_batch',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["off", "8"]}}');
INSERT INTO "trial_params" VALUES(7,2,'sleepy/delay_us',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["0", "3000", "10000", "30000", "60000"]}}');
INSERT INTO "trial_params" VALUES(8,2,'sleepy/preferred',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["none", "4", "2,4"]}}');
INSERT INTO "trial_params" VALUES(9,3,'sleepy/placement',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["1xdefault"]}}');
INSERT INTO "trial_params" VALUES(10,3,'sleepy/max_batch',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["off", "8"]}}');
INSERT INTO "trial_params" VALUES(11,3,'sleepy/delay_us',4.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["0", "3000", "10000", "30000", "60000"]}}');
INSERT INTO "trial_params" VALUES(12,3,'sleepy/preferred',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["none", "4", "2,4"]}}');
INSERT INTO "trial_params" VALUES(13,4,'sleepy/placement',0.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["1xdefault"]}}');
INSERT INTO "trial_params" VALUES(14,4,'sleepy/max_batch',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["off", "8"]}}');
INSERT INTO "trial_params" VALUES(15,4,'sleepy/delay_us',3.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["0", "3000", "10000", "30000", "60000"]}}');
INSERT INTO "trial_params" VALUES(16,4,'sleepy/preferred',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": ["none", "4", "2,4"]}}');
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
INSERT INTO "trial_user_attributes" VALUES(9,2,'claim','{"worker": ["host", 6945], "time": 1798319337.3299644, "candidate": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 0, "preferred": []}}}');
INSERT INTO "trial_user_attributes" VALUES(10,2,'trial','{"number": 1, "origin": "simulator", "settings": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 0, "preferred": []}}, "runs": [{"samples": 186, "latency_ms": {"p50": 40.006099147824145, "p90": 52.2450774472385, "p95": 55.746412940144495, "p99": 65.37462471682181, "mean": 40.51058780485733, "max": 66.67172656904319}, "interval_ms": {"p50": [34.69883058843718, 48.03217987752481], "p90": [44.6399249242509, 64.24860520987193], "p95": null, "p99": null}, "likely_below_ms": {"p50": 43.995759364657644, "p90": 58.12374764509427, "p95": null, "p99": null}, "offered_rps": 372.8, "concurrency": null, "throughput_rps": 368.0, "duration_s": 0.5, "elapsed_s": 0.6671846790000018, "errors": 0, "error_messages": {}, "overloaded": false, "generator": {"processes": 1, "cpu_share": 0.03726287139058983, "lag_p95_ms": 0.08095572329398502, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 186, "latency_ms": {"p50": 40.006099147824145, "p90": 52.2450774472385, "p95": 55.746412940144495, "p99": 65.37462471682181, "mean": 40.51058780485733, "max": 66.67172656904319}, "interval_ms": {"p50": [34.69883058843718, 48.03217987752481], "p90": [44.6399249242509, 64.24860520987193], "p95": null, "p99": null}, "likely_below_ms": {"p50": 43.995759364657644, "p90": 58.12374764509427, "p95": null, "p99": null}}}, "server": {"sleepy": {"requests": 233, "mean_batch_size": 7.28125, "queue_ms": 18.130670291845494, "input_ms": 0.225918, "compute_ms": 20.48419178969957, "output_ms": 0.02626591416309013, "total_ms": 39.07449246351931, "batches": {"1": {"executions": 1, "mean_ms": 20.678256}, "3": {"executions": 1, "mean_ms": 20.533837}, "4": {"executions": 1, "mean_ms": 20.940389}, "6": {"executions": 2, "mean_ms": 20.731249}, "7": {"executions": 3, "mean_ms": 20.74892133333333}, "8": {"executions": 24, "mean_ms": 20.734541041666667}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.035, "inconclusive": ["Too few samples: the run has 186, and p95 needs 200, p99 needs 1,000."]}, {"samples": 346, "latency_ms": {"p50": 304.2516293271053, "p90": 475.91321603298456, "p95": 495.4900489936503, "p99": 510.9737613429574, "mean": 303.9639606596224, "max": 515.3914858721805}, "interval_ms": {"p50": [181.979886843078, 850.456209869449], "p90": [243.88873783108897, 1812.1736175710491], "p95": [247.91585543657132, 1979.2297254299185], "p99": null}, "likely_below_ms": {"p50": 486.40391210566787, "p90": 937.8886674369386, "p95": 1011.465755869523, "p99": null}, "offered_rps": 672.0, "concurrency": null, "throughput_rps": 384.0, "duration_s": 0.5, "elapsed_s": 1.1396372340000198, "errors": 0, "error_messages": {}, "overloaded": true, "generator": {"processes": 1, "cpu_share": 0.05296840152771848, "lag_p95_ms": 0.10360340377745382, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 346, "latency_ms": {"p50": 304.2516293271053, "p90": 475.91321603298456, "p95": 495.4900489936503, "p99": 510.9737613429574, "mean": 303.9639606596224, "max": 515.3914858721805}, "interval_ms": {"p50": [181.979886843078, 850.456209869449], "p90": [243.88873783108897, 1812.1736175710491], "p95": [247.91585543657132, 1979.2297254299185], "p99": null}, "likely_below_ms": {"p50": 486.40391210566787, "p90": 937.8886674369386, "p95": 1011.465755869523, "p99": null}}}, "server": {"sleepy": {"requests": 420, "mean_batch_size": 7.777777777777778, "queue_ms": 239.46096033333333, "input_ms": 0.18540604285714288, "compute_ms": 20.774213078571428, "output_ms": 0.0327118880952381, "total_ms": 260.7677449214286, "batches": {"1": {"executions": 1, "mean_ms": 20.871893}, "3": {"executions": 1, "mean_ms": 21.135681}, "8": {"executions": 52, "mean_ms": 20.99158675}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.09, "inconclusive": ["Too few samples: the run has 346, and p99 needs 1,000.", "Latency grew through the run, so a longer one would give higher percentiles."]}], "simulated_rate_rps": 375.4278234449887, "interpolated_rate_rps": 495.6321677881837, "max_rate_rps": 372.8, "throughput_rps": 368.0, "p95_ms": 55.746412940144495, "mean_batch_size": 7.28125, "gpu_memory_mib": null, "failure": null, "excluded": null, "limits": null, "stream": null, "interpolation_error": 0.14679214891128023, "undisturbed_rate_rps": 692.9652865564453}');
INSERT INTO "trial_user_attributes" VALUES(11,3,'claim','{"worker": ["host", 6945], "time": 1798319339.6782606, "candidate": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 60000, "preferred": []}}}');
INSERT INTO "trial_user_attributes" VALUES(12,3,'trial','{"number": 2, "origin": "simulator", "settings": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 60000, "preferred": []}}, "runs": [{"samples": 200, "latency_ms": {"p50": 60.344314889439175, "p90": 83.49370905024026, "p95": 87.9659910686241, "p99": 96.3254190989657, "mean": 61.97486018306094, "max": 99.16949571358225}, "interval_ms": {"p50": [49.267188280967936, 80.24927241777633], "p90": [63.884229258058134, 125.9387027265819], "p95": [66.99068765750987, 133.98753928104964], "p99": null}, "likely_below_ms": {"p50": 69.65891924094994, "p90": 102.0735842012718, "p95": 108.012020062402, "p99": null}, "offered_rps": 400.0, "concurrency": null, "throughput_rps": 384.0, "duration_s": 0.5, "elapsed_s": 0.6990734590000329, "errors": 0, "error_messages": {}, "overloaded": false, "generator": {"processes": 1, "cpu_share": 0.057076106658270814, "lag_p95_ms": 0.13222343713064666, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 200, "latency_ms": {"p50": 60.344314889439175, "p90": 83.49370905024026, "p95": 87.9659910686241, "p99": 96.3254190989657, "mean": 61.97486018306094, "max": 99.16949571358225}, "interval_ms": {"p50": [49.267188280967936, 80.24927241777633], "p90": [63.884229258058134, 125.9387027265819], "p95": [66.99068765750987, 133.98753928104964], "p99": null}, "likely_below_ms": {"p50": 69.65891924094994, "p90": 102.0735842012718, "p95": 108.012020062402, "p99": null}}}, "server": {"sleepy": {"requests": 250, "mean_batch_size": 7.8125, "queue_ms": 35.009964596, "input_ms": 0.352302504, "compute_ms": 20.549917655999998, "output_ms": 0.032955936, "total_ms": 56.213332044, "batches": {"2": {"executions": 1, "mean_ms": 21.09126}, "8": {"executions": 31, "mean_ms": 20.93391735483871}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.10400000000000001, "inconclusive": ["Too few samples: the run has 200, and p99 needs 1,000."]}, {"samples": 317, "latency_ms": {"p50": 232.62036460149176, "p90": 371.3520677161362, "p95": 389.4262285674579, "p99": 403.58967251091366, "mean": 237.89241472623982, "max": 408.0639969562301}, "interval_ms": {"p50": [139.23343637557235, 649.3160116211845], "p90": [187.76736062819595, 1452.5039968440262], "p95": [194.95622251909177, 1553.822455157998], "p99": null}, "likely_below_ms": {"p50": 371.56076253359174, "p90": 746.3555448437794, "p95": 794.2932734734878, "p99": null}, "offered_rps": 614.4, "concurrency": null, "throughput_rps": 384.0, "duration_s": 0.5, "elapsed_s": 1.023523898999997, "errors": 0, "error_messages": {}, "overloaded": true, "generator": {"processes": 1, "cpu_share": 0.053276387630993655, "lag_p95_ms": 0.08871741613523973, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 317, "latency_ms": {"p50": 232.62036460149176, "p90": 371.3520677161362, "p95": 389.4262285674579, "p99": 403.58967251091366, "mean": 237.89241472623982, "max": 408.0639969562301}, "interval_ms": {"p50": [139.23343637557235, 649.3160116211845], "p90": [187.76736062819595, 1452.5039968440262], "p95": [194.95622251909177, 1553.822455157998], "p99": null}, "likely_below_ms": {"p50": 371.56076253359174, "p90": 746.3555448437794, "p95": 794.2932734734878, "p99": null}}}, "server": {"sleepy": {"requests": 384, "mean_batch_size": 8.0, "queue_ms": 183.53368907552084, "input_ms": 0.23665829166666666, "compute_ms": 20.622049270833333, "output_ms": 0.034031958333333334, "total_ms": 204.6773449296875, "batches": {"8": {"executions": 48, "mean_ms": 20.89273952083333}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.086, "inconclusive": ["Too few samples: the run has 317, and p99 needs 1,000.", "Latency grew through the run, so a longer one would give higher percentiles."]}], "simulated_rate_rps": 375.4278234449887, "interpolated_rate_rps": 494.2381483188402, "max_rate_rps": 400.0, "throughput_rps": 384.0, "p95_ms": 87.9659910686241, "mean_batch_size": 7.8125, "gpu_memory_mib": null, "failure": null, "excluded": null, "limits": null, "stream": null, "interpolation_error": 0.14707635979291958, "undisturbed_rate_rps": 645.7219806120323}');
INSERT INTO "trial_user_attributes" VALUES(13,4,'claim','{"worker": ["host", 6945], "time": 1798319342.0100396, "candidate": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 30000, "preferred": [4]}}}');
INSERT INTO "trial_user_attributes" VALUES(14,4,'trial','{"number": 3, "origin": "optuna", "settings": {"sleepy": {"instances": 1, "threads": null, "max_batch_size": 8, "batching": true, "delay_us": 30000, "preferred": [4]}}, "runs": [{"samples": 209, "latency_ms": {"p50": 117.97141876724531, "p90": 150.7436642288885, "p95": 155.97560712702148, "p99": 163.39599622238416, "mean": 121.32637212544972, "max": 166.34145130461897}, "interval_ms": {"p50": [99.72238585898583, 147.66964650879498], "p90": [120.65345215858592, 207.9697706740122], "p95": [123.22210826275935, 220.6395255546029], "p99": null}, "likely_below_ms": {"p50": 132.36145119677403, "p90": 176.9890088075918, "p95": 185.2384274857534, "p99": null}, "offered_rps": 420.8, "concurrency": null, "throughput_rps": 376.0, "duration_s": 0.5, "elapsed_s": 0.761771604000046, "errors": 0, "error_messages": {}, "overloaded": false, "generator": {"processes": 1, "cpu_share": 0.057626054477048466, "lag_p95_ms": 0.12378056250484935, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 209, "latency_ms": {"p50": 117.97141876724531, "p90": 150.7436642288885, "p95": 155.97560712702148, "p99": 163.39599622238416, "mean": 121.32637212544972, "max": 166.34145130461897}, "interval_ms": {"p50": [99.72238585898583, 147.66964650879498], "p90": [120.65345215858592, 207.9697706740122], "p95": [123.22210826275935, 220.6395255546029], "p99": null}, "likely_below_ms": {"p50": 132.36145119677403, "p90": 176.9890088075918, "p95": 185.2384274857534, "p99": null}}}, "server": {"sleepy": {"requests": 263, "mean_batch_size": 7.305555555555555, "queue_ms": 86.62978658174906, "input_ms": 0.3072434448669202, "compute_ms": 20.617359307984792, "output_ms": 0.035408475285171104, "total_ms": 107.90768954372624, "batches": {"4": {"executions": 2, "mean_ms": 20.9503365}, "5": {"executions": 5, "mean_ms": 20.860471399999998}, "6": {"executions": 1, "mean_ms": 20.93865}, "8": {"executions": 28, "mean_ms": 20.972038285714287}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.122, "inconclusive": ["Too few samples: the run has 209, and p99 needs 1,000."]}, {"samples": 275, "latency_ms": {"p50": 191.6760765328157, "p90": 292.8561446024368, "p95": 306.23763575853343, "p99": 321.7807155040003, "mean": 200.01910600900058, "max": 324.0382053160861}, "interval_ms": {"p50": [130.2224894183321, 380.402623449567], "p90": [171.09560514336587, 857.996099846045], "p95": [175.37442859022178, 933.776955121845], "p99": null}, "likely_below_ms": {"p50": 264.07443191403155, "p90": 482.3375619186609, "p95": 517.6055150501146, "p99": null}, "offered_rps": 529.6, "concurrency": null, "throughput_rps": 360.0, "duration_s": 0.5, "elapsed_s": 0.9451285909999569, "errors": 0, "error_messages": {}, "overloaded": true, "generator": {"processes": 1, "cpu_share": 0.060540623241041265, "lag_p95_ms": 0.11611293127011812, "is_bottleneck": false}, "by_model": {"sleepy": {"samples": 275, "latency_ms": {"p50": 191.6760765328157, "p90": 292.8561446024368, "p95": 306.23763575853343, "p99": 321.7807155040003, "mean": 200.01910600900058, "max": 324.0382053160861}, "interval_ms": {"p50": [130.2224894183321, 380.402623449567], "p90": [171.09560514336587, 857.996099846045], "p95": [175.37442859022178, 933.776955121845], "p99": null}, "likely_below_ms": {"p50": 264.07443191403155, "p90": 482.3375619186609, "p95": 517.6055150501146, "p99": null}}}, "server": {"sleepy": {"requests": 331, "mean_batch_size": 7.5227272727272725, "queue_ms": 154.89387671299093, "input_ms": 0.2448561722054381, "compute_ms": 20.80616615407855, "output_ms": 0.035648815709969785, "total_ms": 176.33700988519638, "batches": {"4": {"executions": 3, "mean_ms": 20.86366866666667}, "5": {"executions": 3, "mean_ms": 21.11120933333333}, "8": {"executions": 38, "mean_ms": 21.09426310526316}}}}, "gpu": null, "stream": null, "machine_cpu_share": 0.11, "inconclusive": ["Too few samples: the run has 275, and p99 needs 1,000.", "Latency grew through the run, so a longer one would give higher percentiles."]}], "simulated_rate_rps": 369.4686516442746, "interpolated_rate_rps": 425.7519439805476, "max_rate_rps": 420.8, "throughput_rps": 376.0, "p95_ms": 155.97560712702148, "mean_batch_size": 7.305555555555555, "gpu_memory_mib": null, "failure": null, "excluded": null, "limits": null, "stream": null, "interpolation_error": 0.08571266084566512, "undisturbed_rate_rps": 468.9452574321889}');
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
INSERT INTO "trial_values" VALUES(2,2,0,4.95632167788183721759e+02,'FINITE');
INSERT INTO "trial_values" VALUES(3,3,0,4.94238148318840217129e+02,'FINITE');
INSERT INTO "trial_values" VALUES(4,4,0,4.25751943980547594044e+02,'FINITE');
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
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-26 21:08:57.307826','2026-12-26 21:08:59.630706');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-26 21:08:59.659304','2026-12-26 21:09:01.955811');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-26 21:09:01.979278','2026-12-26 21:09:04.534608');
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
