# Three pods of two replicas each, which can be updated without losing a request.
#   kubectl create secret generic jaxserve --from-literal=api-key=...
#   kubectl apply -f replicas.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jaxserve
spec:
  replicas: 3
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: jaxserve}
  template:
    metadata:
      labels: {app: jaxserve}
    spec:
      # Longer than the pause before SIGTERM, --drain-seconds and the exit together.
      terminationGracePeriodSeconds: 150
      containers:
        - name: jaxserve
          image: registry.example.com/jaxserve:latest # built from the Dockerfile, with cuda12
          args: [HuggingFaceTB/SmolLM3-3B, --data-parallel-size=2, --drain-seconds=120]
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
            limits: {nvidia.com/gpu: 2}
          volumeMounts:
            - {name: cache, mountPath: /home/jaxserve/.cache}
      volumes:
        - name: cache # a claim here would keep the model and the compiled programs for a new pod
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: jaxserve
spec:
  selector: {app: jaxserve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: jaxserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: jaxserve}
