"""Every flag of vLLM 0.35's `serve`. docs/migrating.md is made from this: run `make docs`.

An entry is `name` for a switch, `name=` for a flag with a value, and `name=...` for one with
several. Among the refused, `name=a|b` is accepted with those values, and a switch when it is off.
"""

VERSION = "0.35"

SUPPORTED = {
    "the model": """
        model config tokenizer revision tokenizer-revision download-dir dtype quantization
        load-format hf-overrides skip-tokenizer-init trust-remote-code generation-config
        override-generation-config max-logprobs max-model-len seed
    """,
    "the cache and the steps": """
        kv-cache-dtype kv-cache-dtype-skip-layers block-size gpu-memory-utilization
        num-gpu-blocks-override enable-prefix-caching enable-chunked-prefill max-num-batched-tokens
        max-num-seqs scheduling-policy kv-offloading-size enforce-eager tensor-parallel-size
    """,
    "speculation": "speculative-config spec-method spec-model spec-tokens",
    "the server": """
        host port served-model-name api-key chat-template default-chat-template-kwargs
        enable-auto-tool-choice tool-call-parser reasoning-parser return-tokens-as-token-ids
        shutdown-timeout root-path disable-log-stats enable-request-id-headers
    """,
    "CORS and TLS": """
        allowed-origins allowed-methods allowed-headers allow-credentials ssl-keyfile ssl-certfile
        ssl-ca-certs ssl-cert-reqs ssl-ciphers
    """,
}

NO_EFFECT = {
    "Octavo chooses among its own kernels": """
        attention-backend= attention-config= moe-backend= linear-backend= kernel-config=
        ir-op-priority= enable-flashinfer-autotune monokernel performance-mode=
        gdn-prefill-backend= kda-prefill-backend= kda-decode-backend= sparse-indexer-topk-backend=
    """,
    "nothing is compiled at start-up, and Octavo chooses which steps are CUDA graphs": """
        compilation-config= optimization-level= cudagraph-capture-sizes=...
        max-cudagraph-capture-size= jit-monitor-mode= jit-monitor-verbose
    """,
    "two steps are always in flight": "async-scheduling async-scheduling-depth=",
    "the scheduler is tuned by max-num-batched-tokens, max-num-seqs and target-itl-ms alone": """
        long-prefill-token-threshold= long-prefill-token-threshold-adaptive watermark=
        scheduler-reserve-full-isl prefill-schedule-interval= cache-aware-admission-window=
        cache-aware-admission-threshold=
    """,
    "a stream sends its tokens as soon as its client can take them": "stream-interval=",
    "Octavo lays out, hashes and sizes its cache in one way": """
        prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit=
        disable-hybrid-kv-cache-manager enable-extensible-kv-cache enable-cumem-allocator
    """,
    "Octavo reads safetensors in one way, and downloads only the files that it needs": """
        safetensors-load-strategy= safetensors-prefetch-num-threads=
        safetensors-prefetch-block-size= shuffle-safetensors-files model-loader-extra-config=
        ignore-patterns=... use-tqdm-on-load pt-load-map-location= max-parallel-loading-workers=
        allow-deprecated-quantization
    """,
    "no model's code is ever run": "code-revision=",
    "LLM.sleep needs no preparation, and frees everything": """
        enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph
        sleep-preserve-parameter-names=... enable-nccl-comm-suspend
    """,
    "only the text model is ever loaded, and images are refused": """
        language-model-only limit-mm-per-prompt= allowed-local-media-path=
        allowed-media-domains=... media-io-kwargs= trust-request-mm-kwargs mm-processor-kwargs=
        mm-processor-cache-gb= mm-processor-cache-type= mm-processor-device= mm-hasher-algorithm=
        mm-shm-cache-max-object-size-mb= mm-shm-cache-buffer-name= mm-encoder-tp-mode=
        mm-encoder-attn-backend= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path=
        mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin= interleave-mm-strings
        skip-mm-profiling video-pruning-rate= video-pruning-method= mm-tensor-ipc=
        mm-tensor-refs-config= mm-ipc-gpu-memory-gb= mm-device-do-normalize
        disable-chunked-mm-input encoder-cache-size=
    """,
    "it is for kinds of model that Octavo does not run": """
        mamba-backend= mamba-ssu-algorithm= mamba-prefill-backend= mamba-cache-dtype=
        mamba-ssm-cache-dtype= mamba-block-size= enable-mamba-cache-stochastic-rounding
        mamba-cache-philox-rounds= enable-mamba-shared-prefix-checkpoint use-replayssm
        replayssm-buffer-len= kv-sharing-fast-prefill swa-bounded-replay enable-hc-sp
        engram-config= diffusion-config= cohere-is-reasoning-model cohere-format=
        enable-flash-late-interaction
    """,
    "ranks are threads of one process, and each holds a slice of every expert": """
        enable-expert-parallel enable-ep-weight-filter expert-placement-strategy= enable-eplb
        eplb-config= all2all-backend= disable-custom-all-reduce enable-batch-sharded-sampling
        enable-shm-tensor-arena master-addr= master-port= distributed-timeout-seconds=
        cpu-distributed-timeout-seconds= ray-workers-use-nsight
    """,
    "it only tunes data, pipeline or context parallelism, which Octavo lacks": """
        data-parallel-backend= data-parallel-address= data-parallel-rpc-port=
        data-parallel-supervisor-port= data-parallel-coordinator-startup-timeout-seconds=
        dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s=
        dp-supervisor-probe-failure-threshold= dp-sync-interval= aggregate-engine-logging
        disable-nccl-for-dp-synchronization enable-dbo ubatch-size= dbo-decode-token-threshold=
        dbo-prefill-token-threshold= dbo-schedule= elastic-ep-max-dp-size= dcp-comm-backend=
        dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size=
        pp-microbatch-min-tokens=
    """,
    "it only tunes LoRA, which Octavo lacks": """
        max-loras= max-lora-rank= max-expert-lora-rank= max-cpu-loras= max-lora-cls-labels=
        lora-dtype= lora-split-k-reduction= lora-target-modules=... fully-sharded-loras
        specialize-active-lora enable-tower-connector-lora enable-lora-embedding-modules
        enable-mixed-moe-lora-format enable-moe-shared-loras
    """,
    "it only tunes offloading of weights, which Octavo lacks": """
        offload-backend= offload-num-in-group= offload-prefetch-step= offload-params=...
        cpu-offload-params=...
    """,
    "the host tier is Octavo's own, and has only a size": """
        kv-offloading-backend= max-num-inflight-kv-loads= max-async-kv-loads-per-step=
    """,
    "usage always has the number of cached tokens": "enable-prompt-tokens-details",
    "one process serves HTTP, with limits of its own and no pages of documentation": """
        api-server-count= renderer-num-workers= h11-max-incomplete-event-size=
        h11-max-header-count= disable-fastapi-docs enable-offline-docs
    """,
    "the log has one line for each request, and never a user's text": """
        enable-log-requests enable-log-outputs enable-log-deltas max-log-len= uvicorn-log-level=
        disable-uvicorn-access-log disable-access-log-for-endpoints= log-error-stack
        enable-logging-iteration-details
    """,
    "/metrics always has the same series": """
        show-hidden-metrics-for-version= kv-cache-metrics kv-cache-metrics-sample=
        cudagraph-metrics enable-mfu-metrics per-request-spec-decode-metrics=
    """,
    "Octavo does not check vLLM's environment variables": "fail-on-environ-validation",
}

REFUSED = {
    "Octavo has no LoRA adapters; merge one into the weights": """
        enable-lora lora-modules=... default-mm-loras=
    """,
    "Octavo has no data parallelism; run replicas behind a router": """
        data-parallel-size=1 data-parallel-size-local=1 data-parallel-rank=0
        data-parallel-start-rank=0 data-parallel-hybrid-lb data-parallel-external-lb
        data-parallel-multi-port-external-lb headless headless-client-handshake-address=
        enable-elastic-ep enable-fault-tolerance fault-tolerance-config=
    """,
    "Octavo shares a model only by tensor parallelism, among threads on one machine": """
        pipeline-parallel-size=1 decode-context-parallel-size=1 prefill-context-parallel-size=1
        nnodes=1 node-rank=0 distributed-executor-backend=mp|uni
    """,
    "Octavo does not place its ranks; use CUDA_VISIBLE_DEVICES and numactl": """
        device-ids= numa-bind numa-bind-nodes=... numa-bind-cpus=...
    """,
    "weights stay on the device, and the cache in this process": """
        cpu-offload-gb=0 offload-group-size=0 kv-transfer-config=
        kv-events-config= ec-transfer-config= ec-events-config= ec-manager-config=
    """,
    "the cache is sized by gpu-memory-utilization or num-gpu-blocks-override": """
        kv-cache-memory-bytes=
    """,
    "steps are bounded by max-num-seqs and max-num-batched-tokens": """
        max-num-active-seqs= max-num-scheduled-tokens=
    """,
    "requests are bounded by max-queue-memory and max-body-bytes": """
        max-num-queued-tokens= max-tokenize-tokens=
    """,
    "Octavo only generates text, from text or token ids": """
        runner=auto|generate convert=auto|none pooler-config= enable-prompt-embeds
        enable-mm-embeds mm-encoder-only
    """,
    "Octavo reads only transformers' config.json and tokenizer.json": """
        tokenizer-mode=auto|hf config-format=auto|hf hf-config-path=
    """,
    "Octavo takes the hub's token from HF_TOKEN": "hf-token=",
    "Octavo quantises only with quantization=fp8": "quantization-config=",
    "a window is part of the model; change it with hf-overrides": "disable-sliding-window",
    "log-probabilities are the model's own, before penalties, temperature and filters": """
        logprobs-mode=raw_logprobs
    """,
    "Octavo's sampler has no such mode": """
        use-fp64-gumbel enable-trace-replay watermark-config= masked-token-ids=...
    """,
    "Octavo reports nothing about a step's insides": """
        enable-return-routed-experts return-sampling-mask aux-output-config=
    """,
    "Octavo runs no plug-in and no model's code": """
        model-impl=auto|vllm model-class-overrides= logits-processors=... io-processor-plugin=
        tool-parser-plugin= reasoning-parser-plugin= middleware= scheduler-cls= worker-cls=auto
        worker-extension-cls= additional-config=
    """,
    "an engine's weights and process cannot be replaced or saved while it runs": """
        weight-transfer-config= checkpoint-prepare-on-startup
    """,
    "grammars have no settings, and a thought's markers come from reasoning-parser": """
        structured-outputs-config= reasoning-config=
    """,
    "each request decides its own tools, effort and usage": """
        tool-strict-level=auto exclude-tools-when-tool-choice-none reasoning-effort-map=
        anthropic-disabled-thinking-effort=auto enable-force-include-usage
    """,
    "the server runs no tools of its own": "tool-server=",
    "a request cannot bring a chat template": "trust-request-chat-template",
    "a template gets each message's content as a string": """
        chat-template-content-format=auto|string
    """,
    "answers have no such field or setting": """
        response-role=assistant fingerprint-mode=none fingerprint-value=
        enable-per-request-metrics sse-keep-alive-interval=0
    """,
    "the server speaks only HTTP over TCP, and lacks these routes": """
        grpc grpc-port= uds= tokens-only enable-scale-out enable-tokenizer-info-endpoint
        enable-server-load-tracking
    """,
    "certificates are read once; restart the server to renew them": "enable-ssl-refresh",
    "Octavo has no tracing or profiler of its own, and fixed histogram buckets": """
        otlp-traces-endpoint= collect-detailed-traces=... enable-layerwise-nvtx-tracing
        profiler-config= custom-histogram-buckets=
    """,
    "the log's only setting is VLLM_LOGGING_LEVEL": "logging-config= log-level=",
    "a hung step is found by step-timeout": "watchdog-config=",
}

OTHER_NAMES = {
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--max-num-queued-reqs": "--max-queue-len",
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dp": "--data-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpe": "--data-parallel-external-lb",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpl": "--data-parallel-size-local",
    "-dpm": "--data-parallel-multi-port-external-lb",
    "-dpn": "--data-parallel-rank",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dc": "--diffusion-config",
    "-sc": "--speculative-config",
    "-O": "--optimization-level",
}
