# A Grafana data source for pbtwist's query API. It needs the Infinity plugin:
#   grafana cli plugins install yesoreyeram-infinity-datasource
# Copy this file to /etc/grafana/provisioning/datasources/, set PBTWIST_READ_TOKEN in Grafana's environment (to any
# word, if the API has no tokens), restart Grafana, and import junos.json.
apiVersion: 1

datasources:
  - name: pbtwist
    uid: pbtwist
    type: yesoreyeram-infinity-datasource
    access: proxy
    # The API as the Grafana server reaches it. Keep `allowedHosts` the same: the token goes nowhere else.
    url: http://127.0.0.1:8081
    jsonData:
      allowedHosts:
        - http://127.0.0.1:8081
      timeoutInSeconds: 120
      # This is the token in the API's `read_token_file`, which can't drop anything. An API without tokens ignores it.
      auth_method: bearerToken
    secureJsonData:
      bearerToken: ${PBTWIST_READ_TOKEN}
