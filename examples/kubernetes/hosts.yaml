# One model on two hosts of eight cards. If either fails both exit, and Kubernetes restarts them.
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-hosts # gives the pods names, by which they find each other before they are ready
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: jaxserve-hosts}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve-leader
spec:
  selector: {app: jaxserve-hosts, role: leader}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# The ports between the hosts have no authentication, so others may reach only the API's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: jaxserve-hosts
spec:
  podSelector:
    matchLabels: {app: jaxserve-hosts}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: jaxserve-hosts}
    - ports:
        - port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: leader
spec:
  serviceName: jaxserve-hosts
  replicas: 1
  selector:
    matchLabels: {app: jaxserve-hosts, role: leader}
  template:
    metadata:
      labels: {app: jaxserve-hosts, role: leader}
    spec:
      # Longer than the pause before SIGTERM, --drain-seconds and the exit together.
      terminationGracePeriodSeconds: 150
      containers:
        - name: jaxserve
          image: registry.example.com/jaxserve:latest # built from the Dockerfile, with cuda12
          args:
            - deepseek-ai/DeepSeek-V3
            - --tensor-parallel-size=16
            - --nnodes=2
            - --node-rank=0
            - --master-addr=leader-0.jaxserve-hosts
            - --drain-seconds=120
          env:
            - name: JAXSERVE_API_KEY
              valueFrom:
                secretKeyRef: {name: jaxserve, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: # an hour to download, load and compile
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 360
          readinessProbe: # fails during a drain, and while the engine sleeps
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
          lifecycle:
            preStop: # the Service must stop sending before the server starts to refuse
              sleep: {seconds: 10}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: cache, mountPath: /home/jaxserve/.cache}
      volumes:
        - name: cache # a claim here would keep the model and the compiled programs for a new pod
          emptyDir: {}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: follower
spec:
  serviceName: jaxserve-hosts
  replicas: 1
  ordinals: {start: 1} # each pod's index is its rank
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: jaxserve-hosts, role: follower}
  template:
    metadata:
      labels: {app: jaxserve-hosts, role: follower}
    spec:
      # Longer than the pause before SIGTERM, --drain-seconds and the exit together.
      terminationGracePeriodSeconds: 150
      containers:
        - name: jaxserve
          image: registry.example.com/jaxserve:latest # built from the Dockerfile, with cuda12
          args:
            - deepseek-ai/DeepSeek-V3
            - --tensor-parallel-size=16
            - --nnodes=2
            - --node-rank=$(RANK)
            - --master-addr=leader-0.jaxserve-hosts
            - --drain-seconds=120
            - --headless
          env:
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
          lifecycle:
            preStop: # the Service must stop sending before the server starts to refuse
              sleep: {seconds: 10}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: cache, mountPath: /home/jaxserve/.cache}
      volumes:
        - name: cache # a claim here would keep the model and the compiled programs for a new pod
          emptyDir: {}
