openapi: 3.1.0
info:
  title: skimd
  version: 0.2.0
  description: >-
    OpenAI's and Anthropic's APIs for one language model. In a request, null is the same as leaving a field out,
    and unknown fields are ignored. A known field that would change the answer but is not implemented, such as
    guided_grammar or lora_path, gets a 400 that names it. For a stream, x-event-data is the schema of each
    event's data.
  license: {name: Apache-2.0, identifier: Apache-2.0}
servers:
  - url: http://127.0.0.1:8000
security:
  - key: []
  - anthropicKey: []
  - {}

paths:
  /v1/chat/completions:
    post:
      operationId: chat
      summary: Answer a conversation
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ChatRequest"}}}
      responses:
        "200":
          description: The answer, or with stream, events and then [DONE].
          content:
            application/json: {schema: {$ref: "#/components/schemas/ChatReply"}}
            text/event-stream:
              x-event-data:
                oneOf: [{$ref: "#/components/schemas/ChatChunk"}, {$ref: "#/components/schemas/Error"}]
        default: {$ref: "#/components/responses/Error"}
  /v1/responses:
    post:
      operationId: respond
      summary: Answer a conversation in the Responses dialect, storing nothing
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/ResponsesRequest"}}}
      responses:
        "200":
          description: The response, or with stream, events that are named after their type.
          content:
            application/json: {schema: {$ref: "#/components/schemas/Response"}}
            text/event-stream:
              x-event-data: {$ref: "#/components/schemas/ResponseEvent"}
        default: {$ref: "#/components/responses/Error"}
  /v1/messages:
    post:
      operationId: message
      summary: Answer a conversation in Anthropic's Messages dialect
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MessagesRequest"}}}
      responses:
        "200":
          description: The message, or with stream, events that are named after their type.
          content:
            application/json: {schema: {$ref: "#/components/schemas/MessagesReply"}}
            text/event-stream:
              x-event-data:
                oneOf: [{$ref: "#/components/schemas/MessagesEvent"}, {$ref: "#/components/schemas/MessagesError"}]
        default: {$ref: "#/components/responses/MessagesError"}
  /v1/messages/count_tokens:
    post:
      operationId: countTokens
      summary: Count the tokens of a conversation in the Messages dialect
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/MessagesPrompt"}}}
      responses:
        "200":
          description: The size of the prompt that the same fields would run on, even if it is too long.
          content:
            application/json:
              schema: {type: object, required: [input_tokens], properties: {input_tokens: {type: integer}}}
        default: {$ref: "#/components/responses/MessagesError"}
  /v1/completions:
    post:
      operationId: complete
      summary: Continue text or token ids
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/CompletionRequest"}}}
      responses:
        "200":
          description: n choices a prompt, or with stream, events and then [DONE].
          content:
            application/json: {schema: {$ref: "#/components/schemas/CompletionReply"}}
            text/event-stream:
              x-event-data:
                oneOf: [{$ref: "#/components/schemas/CompletionReply"}, {$ref: "#/components/schemas/Error"}]
        default: {$ref: "#/components/responses/Error"}
  /v1/packed:
    post:
      operationId: packed
      summary: Continue a variable-length batch of token ids
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/PackedRequest"}}}
      responses:
        "200":
          description: The generated tokens, packed the same way.
          content: {application/json: {schema: {$ref: "#/components/schemas/PackedReply"}}}
        default: {$ref: "#/components/responses/Error"}
  /tokenize:
    post:
      operationId: tokenize
      summary: Turn text or a conversation into token ids
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/TokenizeRequest"}}}
      responses:
        "200":
          description: The ids that the same input would run on.
          content: {application/json: {schema: {$ref: "#/components/schemas/TokenizeReply"}}}
        default: {$ref: "#/components/responses/Error"}
  /detokenize:
    post:
      operationId: detokenize
      summary: Turn token ids into text
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [tokens], properties: {tokens: {$ref: "#/components/schemas/Tokens"}}}
      responses:
        "200":
          description: The text, special tokens included.
          content:
            application/json:
              schema: {type: object, required: [prompt], properties: {prompt: {type: string}}}
        default: {$ref: "#/components/responses/Error"}
  /v1/models:
    get:
      operationId: listModels
      summary: The served model, once under each of its names
      responses:
        "200":
          description: The list.
          content:
            application/json:
              schema:
                type: object
                required: [object, data]
                properties:
                  object: {const: list}
                  data: {type: array, items: {$ref: "#/components/schemas/Model"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/models/{id}:
    get:
      operationId: getModel
      summary: The served model under one name
      parameters:
        - {name: id, in: path, required: true, description: May contain slashes., schema: {type: string}}
      responses:
        "200":
          description: The model.
          content: {application/json: {schema: {$ref: "#/components/schemas/Model"}}}
        default: {$ref: "#/components/responses/Error"}
  /tokenizer_info:
    get:
      operationId: tokenizerInfo
      summary: The special tokens and the chat template
      responses:
        "200":
          description: Each is null if the model has none.
          content:
            application/json:
              schema:
                type: object
                required: [bos_token, eos_token, pad_token, unk_token, chat_template]
                properties:
                  bos_token: {type: [string, "null"]}
                  eos_token: {type: [string, "null"]}
                  pad_token: {type: [string, "null"]}
                  unk_token: {type: [string, "null"]}
                  chat_template: {type: [string, "null"]}
        default: {$ref: "#/components/responses/Error"}
  /reset_prefix_cache:
    post:
      operationId: resetPrefixCache
      summary: Forget every cached prompt; 404 without --enable-reset-prefix-cache
      responses:
        "200": {$ref: "#/components/responses/Ok"}
        default: {$ref: "#/components/responses/Error"}
  /version:
    get:
      operationId: version
      summary: The server's version
      responses:
        "200":
          description: The version.
          content:
            application/json:
              schema: {type: object, required: [version], properties: {version: {type: string}}}
        default: {$ref: "#/components/responses/Error"}
  /openapi.yaml:
    get:
      operationId: describe
      summary: This description
      responses:
        "200":
          description: OpenAPI, in YAML.
          content: {application/yaml: {}}
        default: {$ref: "#/components/responses/Error"}
  /:
    get:
      operationId: page
      summary: A page for chatting with the model
      security: []
      responses:
        "200":
          description: The page.
          content: {text/html: {schema: {type: string}}}
  /page/{name}:
    get:
      operationId: pageFile
      summary: One of the page's files
      security: []
      parameters:
        - {name: name, in: path, required: true, schema: {type: string}}
      responses:
        "200":
          description: The file.
          content: {"*/*": {}}
        default: {$ref: "#/components/responses/Error"}
  /health:
    get:
      operationId: health
      summary: Readiness; 503 while loading, draining, stuck or failed
      security: []
      responses:
        "200": {$ref: "#/components/responses/Ok"}
        "503": {$ref: "#/components/responses/Error"}
  /livez:
    get:
      operationId: livez
      summary: Liveness; 503 while the engine is stuck or has failed
      security: []
      responses:
        "200": {$ref: "#/components/responses/Ok"}
        "503": {$ref: "#/components/responses/Error"}
  /metrics:
    get:
      operationId: metrics
      summary: Prometheus metrics
      security: []
      responses:
        "200":
          description: Prometheus's text format.
          content: {text/plain: {schema: {type: string}}}

components:
  securitySchemes:
    key: {type: http, scheme: bearer, description: Needed only if the server was given a key.}
    anthropicKey: {type: apiKey, in: header, name: X-Api-Key, description: The same key.}

  responses:
    Ok:
      description: All is well.
      content:
        application/json:
          schema: {type: object, required: [status], properties: {status: {const: ok}}}
    Error:
      description: 400, 401, 404, 405, 413, 429 (with Retry-After), 500 or 503.
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    MessagesError:
      description: The same statuses, in the Messages dialect.
      content: {application/json: {schema: {$ref: "#/components/schemas/MessagesError"}}}

  schemas:
    Tokens:
      type: array
      items: {type: integer, minimum: 0}
    Alternatives: {anyOf: [{type: integer, minimum: 0, maximum: 20}, {enum: [false, null]}]}
    Stop: {type: [string, array, "null"], maxLength: 256, maxItems: 32, items: {type: string, maxLength: 256}}
    Empty: {enum: [null, false, "", [], {}]}

    Generation:
      type: object
      properties:
        model: {type: [string, "null"]}
        temperature: {type: [number, "null"], minimum: 0, maximum: 2}
        top_p: {type: [number, "null"], minimum: 0, maximum: 1}
        top_k: {type: [integer, "null"], minimum: -1}
        min_p: {type: [number, "null"], minimum: 0, maximum: 1}
        frequency_penalty: {type: [number, "null"], minimum: -2, maximum: 2}
        presence_penalty: {type: [number, "null"], minimum: -2, maximum: 2}
        repetition_penalty: {type: [number, "null"], minimum: 1.0e-9, maximum: 1.0e+9}
        seed: {type: [integer, "null"], format: int64}
        stop: {$ref: "#/components/schemas/Stop"}
        stop_token_ids: {type: [array, "null"], maxItems: 256, items: {type: integer, minimum: 0}}
        ignore_eos: {type: [boolean, "null"], default: false}
        min_tokens: {type: [integer, "null"], minimum: 0, default: 0, description: No more than max_tokens.}
        logit_bias:
          anyOf:
            - $ref: "#/components/schemas/Empty"
            - type: object
              maxProperties: 1024
              propertyNames: {pattern: "^(0|[1-9][0-9]*)$"}
              additionalProperties: {type: number, minimum: -100, maximum: 100}
        response_format: {$ref: "#/components/schemas/ResponseFormat"}
        structured_outputs:
          description: vLLM's spelling of response_format. Send one of the two, with one member.
          anyOf:
            - $ref: "#/components/schemas/Empty"
            - type: object
              properties:
                json: {$ref: "#/components/schemas/SchemaOrText"}
                json_object: {anyOf: [{$ref: "#/components/schemas/Empty"}, {type: boolean}]}
                regex: {$ref: "#/components/schemas/Regex"}
                choice: {$ref: "#/components/schemas/Strings"}
        guided_json: {$ref: "#/components/schemas/SchemaOrText"}
        guided_regex: {$ref: "#/components/schemas/Regex"}
        guided_choice: {$ref: "#/components/schemas/Strings"}
        json_schema: {$ref: "#/components/schemas/SchemaOrText"}
        regex: {$ref: "#/components/schemas/Regex"}
        allowed_token_ids: {anyOf: [{$ref: "#/components/schemas/Empty"}, {$ref: "#/components/schemas/Tokens"}]}
        bad_words: {$ref: "#/components/schemas/Strings", description: Up to 1024 of up to 256 bytes.}
        truncate_prompt_tokens:
          type: [integer, "null"]
          description: Keeps the end of each prompt. -1 keeps what leaves room for max_tokens.
          minimum: -1
          not: {const: 0}
        thinking_token_budget:
          type: [integer, "null"]
          minimum: -1
          description: After so many tokens the reasoning is closed for the model. -1 is no limit.
        priority: {type: [integer, "null"], default: 0, description: The lower starts sooner.}
        cache_salt: {type: [string, "null"], maxLength: 256}
    SchemaOrText:
      description: A JSON schema.
      anyOf: [{$ref: "#/components/schemas/Empty"}, {type: [object, string]}]
    Regex:
      description: All of the answer matches it.
      anyOf: [{$ref: "#/components/schemas/Empty"}, {type: string}]
    Strings:
      anyOf: [{$ref: "#/components/schemas/Empty"}, {type: array, items: {type: string}}]
    ResponseFormat:
      oneOf:
        - enum: [null, {}]
        - {type: object, required: [type], properties: {type: {enum: [text, json_object]}}}
        - type: object
          required: [type, json_schema]
          properties:
            type: {const: json_schema}
            json_schema: {$ref: "#/components/schemas/WithSchema"}
    WithSchema:
      type: object
      required: [schema]
      properties:
        schema: {type: [object, boolean], examples: [{type: object}]}
        strict: {description: "If true, a schema that cannot be enforced in full is refused."}
    TextOutput:
      type: object
      properties:
        stream: {type: [boolean, "null"], default: false}
        stream_options:
          type: [object, "null"]
          properties:
            include_usage: {type: [boolean, "null"]}
            continuous_usage_stats: {type: [boolean, "null"], description: Needs include_usage.}
        "n": {type: [integer, "null"], minimum: 1, maximum: 128, default: 1}
        best_of: {type: [integer, "null"], minimum: 1, maximum: 128, description: "At least n; in a stream, n."}
        include_stop_str_in_output: {type: [boolean, "null"], default: false}
        prompt_logprobs: {$ref: "#/components/schemas/Alternatives", description: Not in a stream.}
        return_progress: {type: [boolean, "null"], default: false, description: In a stream.}
        return_block_map: {type: [boolean, "null"], default: false}
        skip_special_tokens: {type: [boolean, "null"], default: true}
        return_token_ids: {type: [boolean, "null"], default: false}
        return_tokens_as_token_ids: {type: [boolean, "null"], default: false, description: In logprobs.}
    Message:
      type: object
      required: [role]
      anyOf:
        - {required: [content], properties: {content: {type: [string, array]}}}
        - properties: {role: {const: assistant}}
      properties:
        role: {enum: [system, developer, user, assistant, tool]}
        content:
          type: [string, array, "null"]
          items: {oneOf: [{$ref: "#/components/schemas/TextPart"}, {$ref: "#/components/schemas/RefusalPart"}]}
        refusal: {description: The assistant's. A string stands in for missing content.}
        reasoning: {description: A string stands in for reasoning_content.}
        reasoning_content: {description: Usually a string. The template gets it as it is.}
        tool_call_id: {description: Usually a string. The template gets it as it is.}
        tool_calls:
          type: [array, "null"]
          items: {$ref: "#/components/schemas/ToolReference"}
    TextPart: {type: object, required: [type, text], properties: {type: {const: text}, text: {type: string}}}
    RefusalPart:
      {type: object, required: [type, refusal], properties: {type: {const: refusal}, refusal: {type: string}}}
    ToolReference:
      type: object
      anyOf:
        - {required: [function], properties: {function: {$ref: "#/components/schemas/Named"}}}
        - {required: [type, custom], properties: {type: {const: custom}, custom: {$ref: "#/components/schemas/Named"}}}
    Named: {type: object, required: [name], properties: {name: {type: string}}}
    Tool:
      type: object
      anyOf:
        - required: [function]
          properties:
            type: {enum: [function, null]}
            function: {$ref: "#/components/schemas/Function"}
        - description: It takes plain text. A grammar in its format is shown to the model, and not enforced.
          required: [type, custom]
          properties:
            type: {const: custom}
            custom: {$ref: "#/components/schemas/Function"}
        - $ref: "#/components/schemas/HostedTool"
    HostedTool:
      type: object
      description: One that its provider would define or run, such as web_search. It is left out.
      required: [type]
      properties:
        type: {type: string, not: {enum: [function, custom]}}
        function: {type: "null"}
        parameters: {type: "null"}
        input_schema: {type: "null"}
    AllowedTools:
      type: object
      description: Only these may be called. The model is still shown all the tools.
      required: [mode, tools]
      properties: {mode: {enum: [auto, required]}, tools: {type: array, items: {type: object}}}
    Function:
      type: object
      required: [name]
      properties:
        name: {type: string, pattern: '^[^\x00-\x1f"\\<>]+$'}
        description: {type: [string, "null"]}
        parameters: {type: [object, "null"], description: A JSON schema.}
        strict: {type: [boolean, "null"]}
    Conversation:
      type: object
      required: [messages]
      properties:
        messages: {type: array, minItems: 1, items: {$ref: "#/components/schemas/Message"}}
        tools: {type: [array, "null"], description: For the template.}
        reasoning_effort: {type: [string, "null"], description: "For the template; none turns thinking off."}
        enable_thinking: {type: [boolean, "null"], description: For the template; wins over reasoning_effort.}
        continue_final_message: {type: [boolean, "null"], default: false}
        chat_template_kwargs: {type: [object, "null"]}
        add_generation_prompt: {type: [boolean, "null"], description: True unless the last message is continued.}
        add_special_tokens: {type: [boolean, "null"], default: true}

    ChatRequest:
      allOf:
        - $ref: "#/components/schemas/Conversation"
        - $ref: "#/components/schemas/Generation"
        - $ref: "#/components/schemas/TextOutput"
      anyOf:
        - properties: {tools: {maxItems: 1024, items: {$ref: "#/components/schemas/Tool"}}}
        - {required: [tool_choice], properties: {tool_choice: {const: none}}}
      properties:
        tool_choice:
          anyOf:
            - enum: [auto, none, required, null]
            - $ref: "#/components/schemas/ToolReference"
            - type: object
              required: [type, allowed_tools]
              properties:
                type: {const: allowed_tools}
                allowed_tools: {$ref: "#/components/schemas/AllowedTools"}
        max_tokens: {type: [integer, "null"], minimum: 1}
        max_completion_tokens: {type: [integer, "null"], minimum: 1, description: Wins over max_tokens.}
        parallel_tool_calls: {type: [boolean, "null"], default: true}
        logprobs: {type: [boolean, "null"], default: false}
        top_logprobs: {type: [integer, "null"], minimum: 0, maximum: 20}
    ResponsesRequest:
      allOf:
        - $ref: "#/components/schemas/Generation"
      required: [input]
      properties:
        input: {type: [string, array], items: {$ref: "#/components/schemas/InputItem"}, examples: [Hello]}
        instructions: {type: [string, "null"]}
        max_output_tokens: {type: [integer, "null"], minimum: 1}
        tools: {type: [array, "null"], items: {$ref: "#/components/schemas/ResponsesTool"}}
        tool_choice: {$ref: "#/components/schemas/ResponsesToolChoice", default: auto}
        parallel_tool_calls: {type: [boolean, "null"], default: true}
        text: {type: [object, "null"], properties: {format: {$ref: "#/components/schemas/TextFormat"}}}
        reasoning: {type: [object, "null"], properties: {effort: {type: [string, "null"]}}}
        chat_template_kwargs: {type: [object, "null"]}
        metadata: {type: [object, "null"], description: Repeated in the reply.}
        store: {description: Nothing is stored either way.}
        stream: {type: [boolean, "null"], default: false}
    InputItem:
      type: object
      oneOf:
        - required: [role, content]
          properties:
            type: {enum: [message, null]}
            role: {enum: [system, developer, user, assistant]}
            content: {$ref: "#/components/schemas/InputText"}
        - required: [type]
          properties:
            type: {const: reasoning}
            content: {anyOf: [{$ref: "#/components/schemas/Empty"}, {$ref: "#/components/schemas/InputText"}]}
            summary: {description: Parts that are read if there is no content.}
        - required: [type, call_id, name, arguments]
          properties:
            type: {const: function_call}
            call_id: {type: string}
            namespace: {type: [string, "null"]}
            name: {type: string}
            arguments: {type: string}
        - required: [type, call_id, name, input]
          properties:
            type: {const: custom_tool_call}
            call_id: {type: string}
            namespace: {type: [string, "null"]}
            name: {type: string}
            input: {type: string}
        - required: [type, call_id, output]
          properties:
            type: {enum: [function_call_output, custom_tool_call_output]}
            call_id: {type: string}
            output: {$ref: "#/components/schemas/InputText"}
        - description: What another server's hosted tools did. It is left out.
          required: [type]
          properties:
            type:
              enum: [web_search_call, file_search_call, code_interpreter_call, image_generation_call, mcp_call,
                     mcp_list_tools]
    InputText: {type: [string, array], items: {$ref: "#/components/schemas/InputPart"}}
    InputPart:
      type: object
      anyOf:
        - {required: [text], properties: {text: {type: string}}}
        - $ref: "#/components/schemas/RefusalPart"
    ResponsesFunction:
      anyOf:
        - allOf: [{$ref: "#/components/schemas/Function"}]
          required: [type]
          properties: {type: {enum: [function, custom]}}
        - $ref: "#/components/schemas/HostedTool"
    ResponsesTool:
      anyOf:
        - $ref: "#/components/schemas/ResponsesFunction"
        - allOf: [{$ref: "#/components/schemas/Function"}]
          required: [type, tools]
          properties:
            type: {const: namespace}
            tools: {type: array, items: {$ref: "#/components/schemas/ResponsesFunction"}}
    ResponsesToolChoice:
      oneOf:
        - enum: [auto, none, required, null]
        - type: object
          required: [type, name]
          properties: {type: {enum: [function, custom]}, name: {type: string}}
        - allOf: [{$ref: "#/components/schemas/AllowedTools"}]
          required: [type]
          properties: {type: {const: allowed_tools}}
    TextFormat:
      oneOf:
        - enum: [null, {}]
        - {type: object, required: [type], properties: {type: {enum: [text, json_object]}}}
        - allOf: [{$ref: "#/components/schemas/WithSchema"}]
          required: [type]
          properties: {type: {const: json_schema}}
    MessagesPrompt:
      type: object
      required: [messages]
      properties:
        system: {$ref: "#/components/schemas/TextBlocks"}
        messages:
          type: array
          description: The answer goes on from a last message of the assistant's.
          minItems: 1
          items:
            type: object
            required: [role, content]
            properties:
              role: {enum: [user, assistant, system]}
              content: {type: [string, array], items: {$ref: "#/components/schemas/InputBlock"}, examples: [Hello]}
        tools:
          type: [array, "null"]
          items:
            anyOf:
              - allOf: [{$ref: "#/components/schemas/Function"}]
                required: [input_schema]
                properties: {input_schema: {type: object}}
              - $ref: "#/components/schemas/HostedTool"
        tool_choice:
          type: [object, "null"]
          required: [type]
          properties:
            type: {enum: [auto, any, none, tool]}
            name: {description: For the type tool.}
            disable_parallel_tool_use: {type: [boolean, "null"], default: false}
        thinking:
          type: [object, "null"]
          required: [type]
          properties:
            type: {type: string, description: Any but disabled sets the template's enable_thinking.}
            budget_tokens: {type: [integer, "null"], minimum: 0}
        output_config: {type: [object, "null"], properties: {effort: {type: [string, "null"]}}}
        chat_template_kwargs: {type: [object, "null"]}
    MessagesRequest:
      allOf:
        - $ref: "#/components/schemas/MessagesPrompt"
        - $ref: "#/components/schemas/Generation"
      properties:
        max_tokens: {type: [integer, "null"], minimum: 1}
        stop_sequences: {$ref: "#/components/schemas/Stop"}
        output_config: {type: [object, "null"], properties: {format: {$ref: "#/components/schemas/TextFormat"}}}
        stream: {type: [boolean, "null"], default: false}
    TextBlocks: {type: [string, array, "null"], items: {$ref: "#/components/schemas/TextBlock"}}
    TextBlock:
      oneOf:
        - $ref: "#/components/schemas/TextPart"
        - type: object
          required: [type, source]
          properties:
            type: {const: document}
            source: {type: object, required: [type, data], properties: {type: {const: text}, data: {type: string}}}
        - type: object
          required: [type, tool_name]
          properties: {type: {const: tool_reference}, tool_name: {type: string}}
    InputBlock:
      type: object
      oneOf:
        - $ref: "#/components/schemas/TextBlock"
        - {required: [type, thinking], properties: {type: {const: thinking}, thinking: {type: string}}}
        - $ref: "#/components/schemas/ToolUse"
        - required: [type, tool_use_id]
          properties:
            type: {const: tool_result}
            tool_use_id: {type: string}
            content: {$ref: "#/components/schemas/TextBlocks"}
        - description: What another server encrypted, or did with its hosted tools. It is left out.
          required: [type]
          properties: {type: {type: string, pattern: "^redacted_thinking$|_tool_use|_tool_result"}}
    ToolUse:
      type: object
      required: [type, id, name, input]
      properties:
        type: {const: tool_use}
        id: {type: string}
        name: {type: string}
        input: {type: object, additionalProperties: true}
    CompletionRequest:
      allOf:
        - $ref: "#/components/schemas/Generation"
        - $ref: "#/components/schemas/TextOutput"
      required: [prompt]
      properties:
        prompt:
          examples: [Once upon a time]
          anyOf:
            - type: string
            - {$ref: "#/components/schemas/Tokens", minItems: 1}
            - type: array
              minItems: 1
              maxItems: 4096
              items: {anyOf: [{type: string}, {$ref: "#/components/schemas/Tokens", minItems: 1}]}
        add_special_tokens: {type: [boolean, "null"], default: true}
        max_tokens: {type: [integer, "null"], minimum: 0, default: 16, description: 0 needs echo.}
        max_completion_tokens: {type: [integer, "null"], minimum: 0, examples: [16], description: Wins over max_tokens.}
        echo: {type: [boolean, "null"], default: false}
        logprobs: {$ref: "#/components/schemas/Alternatives"}
    PackedRequest:
      allOf:
        - $ref: "#/components/schemas/Generation"
      required: [tokens, cu_seqlens]
      properties:
        tokens: {$ref: "#/components/schemas/Tokens", minItems: 1, examples: [[1, 8, 3]]}
        cu_seqlens:
          examples: [[0, 2, 3]]
          type: array
          description: Starts at 0, rises strictly and ends at the number of tokens.
          minItems: 2
          maxItems: 4097
          items: {type: integer, minimum: 0}
        max_tokens: {type: [integer, array, "null"], minimum: 1, items: {type: integer, minimum: 1}, default: 16}
        max_completion_tokens: {type: [integer, "null"], minimum: 1, description: Wins over a single max_tokens.}
    TokenizeRequest:
      anyOf:
        - $ref: "#/components/schemas/Conversation"
        - type: object
          required: [prompt]
          properties:
            prompt: {type: string}
            add_special_tokens: {type: [boolean, "null"], default: true}

    Usage:
      type: object
      required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
      properties:
        prompt_tokens: {type: integer}
        completion_tokens: {type: integer}
        total_tokens: {type: integer}
        prompt_tokens_details:
          {type: object, required: [cached_tokens], properties: {cached_tokens: {type: integer}}}
        completion_tokens_details:
          type: object
          required: [reasoning_tokens]
          properties:
            reasoning_tokens: {type: integer}
            accepted_prediction_tokens:
              {type: integer, description: "With return_progress: the tokens that speculation guessed."}
    ReasoningTokens: {type: object, required: [reasoning_tokens], properties: {reasoning_tokens: {type: integer}}}
    Envelope:
      type: object
      required: [id, object, created, model, choices]
      properties:
        id: {type: string}
        created: {type: integer}
        model: {type: string}
        usage: {$ref: "#/components/schemas/Usage"}
        prompt_progress:
          type: object
          description: In events that have no choices.
          required: [total, cache, processed]
          properties: {total: {type: integer}, cache: {type: integer}, processed: {type: integer}}
    Choice:
      type: object
      required: [index, logprobs, finish_reason]
      properties:
        index: {type: integer}
        finish_reason: {enum: [stop, length, tool_calls, null]}
        token_ids: {$ref: "#/components/schemas/Tokens"}
        block_map: {$ref: "#/components/schemas/BlockMap"}
    BlockMap:
      type: object
      required: [block_size, lists, tokens]
      properties:
        block_size: {type: integer}
        lists: {type: integer}
        texts: {type: array, items: {type: string}, description: "The prompt by blocks, in a choice's first map."}
        tokens:
          type: array
          items:
            type: object
            required: [token, blocks, first, last, gaps, counts]
            properties:
              token: {type: string}
              blocks: {type: integer}
              first: {type: integer}
              last: {type: integer}
              gaps: {type: array, items: {type: integer}}
              counts: {type: array, items: {type: integer}}
    PromptLogprobs:
      type: array
      items:
        type: [object, "null"]
        description: By token id.
        additionalProperties:
          type: object
          required: [logprob, rank, decoded_token]
          properties: {logprob: {type: number}, rank: {type: [integer, "null"]}, decoded_token: {type: string}}
    Answer:
      type: object
      required: [content]
      properties:
        role: {const: assistant}
        content: {type: [string, "null"]}
        reasoning: {type: string}
        reasoning_content: {type: string}
        tool_calls:
          type: array
          items:
            type: object
            description: In a stream, only a call's first piece has its id, type and name.
            anyOf: [{required: [id, type]}, {required: [index]}]
            oneOf: [{required: [function]}, {required: [custom]}]
            properties:
              index: {type: integer, description: In a stream.}
              id: {type: string}
              type: {enum: [function, custom]}
              function:
                type: object
                required: [arguments]
                properties: {name: {type: string}, arguments: {type: string}}
              custom: {type: object, required: [input], properties: {name: {type: string}, input: {type: string}}}
    ChatToken:
      type: object
      required: [token, logprob, bytes]
      properties:
        token: {type: string}
        logprob: {type: number, maximum: 0}
        bytes: {type: array, items: {type: integer}}
    ChatLogprobs:
      type: [object, "null"]
      required: [content, refusal]
      properties:
        refusal: {type: "null"}
        content:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/ChatToken"}]
            required: [top_logprobs]
            properties: {top_logprobs: {type: array, items: {$ref: "#/components/schemas/ChatToken"}}}
    ChatReply:
      allOf: [{$ref: "#/components/schemas/Envelope"}]
      required: [usage]
      properties:
        object: {const: chat.completion}
        prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
        prompt_token_ids: {$ref: "#/components/schemas/Tokens"}
        choices:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/Choice"}]
            required: [message]
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              message:
                allOf: [{$ref: "#/components/schemas/Answer"}]
                required: [role, refusal]
                properties: {refusal: {type: "null"}}
    ChatChunk:
      allOf: [{$ref: "#/components/schemas/Envelope"}]
      properties:
        object: {const: chat.completion.chunk}
        prompt_token_ids: {$ref: "#/components/schemas/Tokens"}
        choices:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/Choice"}]
            required: [delta]
            properties:
              logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
              delta: {$ref: "#/components/schemas/Answer"}
    CompletionReply:
      allOf: [{$ref: "#/components/schemas/Envelope"}]
      properties:
        object: {const: text_completion}
        choices:
          type: array
          items:
            allOf: [{$ref: "#/components/schemas/Choice"}]
            required: [text]
            properties:
              text: {type: string}
              prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
              prompt_token_ids: {$ref: "#/components/schemas/Tokens"}
              logprobs:
                type: [object, "null"]
                required: [tokens, token_logprobs, top_logprobs, text_offset]
                properties:
                  tokens: {type: array, items: {type: string}}
                  token_logprobs: {type: array, items: {type: [number, "null"]}}
                  top_logprobs: {type: array, items: {type: [object, "null"], additionalProperties: {type: number}}}
                  text_offset: {type: array, items: {type: integer}}
    Response:
      type: object
      required:
        [id, object, created_at, model, status, error, incomplete_details, output, usage, instructions, metadata,
         tools, tool_choice, parallel_tool_calls, text, reasoning, temperature, top_p, max_output_tokens, store,
         background, previous_response_id, truncation]
      properties:
        id: {type: string}
        object: {const: response}
        created_at: {type: integer}
        model: {type: string}
        status: {enum: [in_progress, completed, incomplete, failed]}
        error:
          type: [object, "null"]
          required: [code, message]
          properties: {code: {const: server_error}, message: {type: string}}
        incomplete_details:
          {type: [object, "null"], required: [reason], properties: {reason: {const: max_output_tokens}}}
        output: {type: array, items: {$ref: "#/components/schemas/OutputItem"}}
        usage:
          type: [object, "null"]
          required: [input_tokens, input_tokens_details, output_tokens, output_tokens_details, total_tokens]
          properties:
            input_tokens: {type: integer}
            input_tokens_details:
              type: object
              required: [cached_tokens, cache_write_tokens]
              properties: {cached_tokens: {type: integer}, cache_write_tokens: {const: 0}}
            output_tokens: {type: integer}
            output_tokens_details: {$ref: "#/components/schemas/ReasoningTokens"}
            total_tokens: {type: integer}
        instructions: {type: [string, "null"]}
        metadata: {$ref: "#/components/schemas/AsSent"}
        tools: {type: array, items: {$ref: "#/components/schemas/AsSent"}}
        tool_choice: {oneOf: [{enum: [auto, none, required]}, {$ref: "#/components/schemas/AsSent"}]}
        parallel_tool_calls: {type: boolean}
        text: {type: object, required: [format], properties: {format: {$ref: "#/components/schemas/AsSent"}}}
        reasoning:
          type: object
          required: [effort, summary]
          properties: {effort: {type: [string, "null"]}, summary: {type: "null"}}
        temperature: {type: number}
        top_p: {type: number}
        max_output_tokens: {type: [integer, "null"]}
        store: {const: false}
        background: {const: false}
        previous_response_id: {type: "null"}
        truncation: {const: disabled}
    AsSent: {type: object, additionalProperties: true, description: As the request had it.}
    OutputItem:
      type: object
      required: [id, type, status]
      properties:
        id: {type: string}
        status: {enum: [in_progress, completed, incomplete]}
      oneOf:
        - required: [summary, content]
          properties:
            type: {const: reasoning}
            summary: {type: array, maxItems: 0}
            content: {type: array, maxItems: 1, items: {$ref: "#/components/schemas/ReasoningText"}}
        - required: [role, content]
          properties:
            type: {const: message}
            role: {const: assistant}
            content: {type: array, maxItems: 1, items: {$ref: "#/components/schemas/OutputText"}}
        - required: [call_id, name, arguments]
          properties:
            type: {const: function_call}
            call_id: {type: string}
            namespace: {type: string}
            name: {type: string}
            arguments: {type: string}
        - required: [call_id, name, input]
          properties:
            type: {const: custom_tool_call}
            call_id: {type: string}
            namespace: {type: string}
            name: {type: string}
            input: {type: string}
    ReasoningText:
      type: object
      required: [type, text]
      properties: {type: {const: reasoning_text}, text: {type: string}}
    OutputText:
      type: object
      required: [type, text, annotations, logprobs]
      properties:
        type: {const: output_text}
        text: {type: string}
        annotations: {type: array, maxItems: 0}
        logprobs: {type: array, maxItems: 0}
    ItemPlace:
      required: [item_id, output_index]
      properties: {item_id: {type: string}, output_index: {type: integer}}
    PartPlace:
      allOf: [{$ref: "#/components/schemas/ItemPlace"}]
      required: [content_index]
      properties: {content_index: {const: 0}}
    ResponseEvent:
      type: object
      required: [type, sequence_number]
      properties:
        sequence_number: {type: integer, description: Counts from 0.}
      oneOf:
        - required: [response]
          properties:
            type:
              enum: [response.created, response.in_progress, response.completed, response.incomplete, response.failed]
            response: {$ref: "#/components/schemas/Response"}
        - required: [output_index, item]
          properties:
            type: {enum: [response.output_item.added, response.output_item.done]}
            output_index: {type: integer}
            item: {$ref: "#/components/schemas/OutputItem"}
        - allOf: [{$ref: "#/components/schemas/PartPlace"}]
          required: [part]
          properties:
            type: {enum: [response.content_part.added, response.content_part.done]}
            part: {oneOf: [{$ref: "#/components/schemas/ReasoningText"}, {$ref: "#/components/schemas/OutputText"}]}
        - allOf: [{$ref: "#/components/schemas/PartPlace"}]
          required: [delta]
          properties:
            type: {const: response.reasoning_text.delta}
            delta: {type: string}
        - allOf: [{$ref: "#/components/schemas/PartPlace"}]
          required: [text]
          properties:
            type: {const: response.reasoning_text.done}
            text: {type: string}
        - allOf: [{$ref: "#/components/schemas/PartPlace"}]
          required: [delta, logprobs]
          properties:
            type: {const: response.output_text.delta}
            delta: {type: string}
            logprobs: {type: array, maxItems: 0}
        - allOf: [{$ref: "#/components/schemas/PartPlace"}]
          required: [text, logprobs]
          properties:
            type: {const: response.output_text.done}
            text: {type: string}
            logprobs: {type: array, maxItems: 0}
        - allOf: [{$ref: "#/components/schemas/ItemPlace"}]
          required: [delta]
          properties:
            type: {enum: [response.function_call_arguments.delta, response.custom_tool_call_input.delta]}
            delta: {type: string}
        - allOf: [{$ref: "#/components/schemas/ItemPlace"}]
          required: [arguments]
          properties:
            type: {const: response.function_call_arguments.done}
            arguments: {type: string}
        - allOf: [{$ref: "#/components/schemas/ItemPlace"}]
          required: [input]
          properties:
            type: {const: response.custom_tool_call_input.done}
            input: {type: string}
        - allOf: [{$ref: "#/components/schemas/Error"}]
          required: [code, message, param]
          properties:
            type: {const: error}
            code: {const: server_error}
            message: {type: string}
            param: {type: "null"}
    MessagesReply:
      allOf: [{$ref: "#/components/schemas/MessagesStop"}]
      required: [id, type, role, model, content, usage]
      properties:
        id: {type: string}
        type: {const: message}
        role: {const: assistant}
        model: {type: string}
        content: {type: array, items: {$ref: "#/components/schemas/OutputBlock"}}
        usage: {$ref: "#/components/schemas/MessagesUsage"}
    MessagesStop:
      type: object
      required: [stop_reason, stop_sequence]
      properties:
        stop_reason: {enum: [end_turn, tool_use, stop_sequence, max_tokens, model_context_window_exceeded, null]}
        stop_sequence: {type: [string, "null"]}
    MessagesUsage:
      type: object
      required: [input_tokens, cache_creation_input_tokens, cache_read_input_tokens, output_tokens]
      properties:
        input_tokens: {type: integer, description: Without those read from the cache.}
        cache_creation_input_tokens: {const: 0}
        cache_read_input_tokens: {type: integer}
        output_tokens: {type: integer}
    OutputBlock:
      type: object
      oneOf:
        - $ref: "#/components/schemas/TextPart"
        - required: [type, thinking, signature]
          properties: {type: {const: thinking}, thinking: {type: string}, signature: {type: string}}
        - $ref: "#/components/schemas/ToolUse"
    MessagesEvent:
      type: object
      required: [type]
      oneOf:
        - required: [message]
          properties: {type: {const: message_start}, message: {$ref: "#/components/schemas/MessagesReply"}}
        - required: [index, content_block]
          properties:
            type: {const: content_block_start}
            index: {type: integer}
            content_block: {$ref: "#/components/schemas/OutputBlock"}
        - required: [index, delta]
          properties:
            type: {const: content_block_delta}
            index: {type: integer}
            delta:
              type: object
              required: [type]
              oneOf:
                - {required: [text], properties: {type: {const: text_delta}, text: {type: string}}}
                - {required: [thinking], properties: {type: {const: thinking_delta}, thinking: {type: string}}}
                - {required: [signature], properties: {type: {const: signature_delta}, signature: {type: string}}}
                - required: [partial_json]
                  properties: {type: {const: input_json_delta}, partial_json: {type: string}}
        - {required: [index], properties: {type: {const: content_block_stop}, index: {type: integer}}}
        - required: [delta, usage]
          properties:
            type: {const: message_delta}
            delta: {$ref: "#/components/schemas/MessagesStop"}
            usage: {$ref: "#/components/schemas/MessagesUsage"}
        - properties: {type: {enum: [message_stop, ping]}}
    MessagesError:
      type: object
      required: [type, error]
      properties:
        type: {const: error}
        error:
          type: object
          required: [type, message]
          properties:
            type:
              enum: [invalid_request_error, authentication_error, not_found_error, request_too_large,
                     rate_limit_error, api_error, overloaded_error]
            message: {type: string}
            details: {type: object, required: [error_code], properties: {error_code: {type: string}}}
    PackedReply:
      type: object
      required: [tokens, cu_seqlens, logprobs, finish_reasons, usage]
      properties:
        tokens: {$ref: "#/components/schemas/Tokens"}
        cu_seqlens: {type: array, items: {type: integer}}
        logprobs: {type: array, items: {type: number}}
        finish_reasons: {type: array, items: {enum: [stop, length]}}
        usage: {$ref: "#/components/schemas/Usage"}
    TokenizeReply:
      type: object
      required: [tokens, count, max_model_len]
      properties:
        tokens: {$ref: "#/components/schemas/Tokens"}
        count: {type: integer}
        max_model_len: {type: integer}
    Model:
      type: object
      required: [id, object, created, owned_by, root, max_model_len, dummy_weights]
      properties:
        id: {type: string}
        object: {const: model}
        created: {type: integer}
        owned_by: {type: string}
        root: {type: string, description: The folder or hub name that the server was given.}
        max_model_len: {type: integer}
        dummy_weights: {type: boolean}
    Error:
      type: object
      required: [error]
      properties:
        error:
          type: object
          required: [message, type, param, code]
          properties:
            message: {type: string}
            type: {enum: [invalid_request_error, rate_limit_error, server_error]}
            param: {type: [string, "null"]}
            code: {enum: [context_length_exceeded, invalid_api_key, model_not_found, null]}
