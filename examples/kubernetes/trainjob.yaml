# Three pods with a GPU each, for Kubeflow Trainer 2.x. See docs/guides/hardware/kubernetes.md.
# The runtime describes a pod, and serves any number of jobs.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: lockstep
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    torch: {}
  template:
    spec:
      failurePolicy:
        maxRestarts: 3  # Of all pods together.
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              backoffLimit: 0
              template:
                metadata:
                  labels:
                    sidecar.istio.io/inject: "false"  # Replicas connect on ports that no Service lists.
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 120  # Enough for a step and a checkpoint.
                  containers:
                    - name: node
                      image: YOUR_IMAGE
                      envFrom:
                        - secretRef: {name: bucket}  # AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_ENDPOINT_URL.
                      env:
                        - {name: LOCKSTEP_CACHE, value: /cache}
                        - name: LOCKSTEP_SECRET
                          valueFrom:
                            secretKeyRef: {name: lockstep, key: secret}
                        - name: LOCKSTEP_JOB_ID  # Kept through restarts, and new when the job is created again.
                          valueFrom:
                            fieldRef:
                              fieldPath: metadata.labels['jobset.sigs.k8s.io/jobset-uid']
                      volumeMounts:
                        - {name: cache, mountPath: /cache}
                        - {name: shm, mountPath: /dev/shm}
                  volumes:
                    - name: cache  # The first pod's working copy of the run.
                      emptyDir: {}
                    - name: shm  # A container's own 64 MB are too few for NCCL and for loader workers.
                      emptyDir: {medium: Memory, sizeLimit: 8Gi}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: digits
spec:
  runtimeRef: {name: lockstep, kind: TrainingRuntime}
  trainer:
    command: [python, -m, runner, strategy=ddp, logger=none, "hydra.run.dir=s3://YOUR_BUCKET/digits"]
    numNodes: 3
    numProcPerNode: 1  # The replicas in each pod. Keep it equal to the pod's GPUs.
    resourcesPerNode:
      limits: {nvidia.com/gpu: 1}
