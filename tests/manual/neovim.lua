-- Uses the language server as a person would, and prints what Neovim got as JSON. The settings come from the manual.
local asked = vim.json.decode(vim.env.ASKED)
local seen = { hovers = {}, completions = {} }

local function wait(condition)
  assert(vim.wait(120000, condition, 20), "it never happened")
end

local function go_to(marked)
  local before, after = marked:match("(.*)|(.*)")
  assert(vim.fn.search("\\V" .. before .. "\\zs" .. after, "cw") > 0, marked)
end

local function request(method, marked)
  go_to(marked)
  local client = vim.lsp.get_clients({ bufnr = 0 })[1]
  return client:request_sync(method, vim.lsp.util.make_position_params(0, client.offset_encoding), 120000, 0).result
end

local function text()
  return table.concat(vim.api.nvim_buf_get_lines(0, 0, -1, true), "\n")
end

vim.cmd.edit("spec.dsl")
wait(function() return #vim.diagnostic.get(0) > 0 end)
seen.codes = vim.tbl_map(function(found) return found.code end, vim.diagnostic.get(0))

go_to(asked.mistake)
vim.lsp.buf.code_action({ apply = true })
wait(function() return #vim.diagnostic.get(0) == 0 end)
vim.lsp.buf.format({ timeout_ms = 120000 })
seen.text = text()

for _, marked in ipairs(asked.places) do
  seen.hovers[marked] = vim.tbl_get(request("textDocument/hover", marked) or {}, "contents", "value") or ""
  seen.completions[marked] = vim.tbl_map(function(item) return item.label end, request("textDocument/completion", marked))
end

go_to(asked.reference)
vim.lsp.buf.definition()
wait(function() return vim.bo.filetype == "python" end)
seen.definition = vim.api.nvim_get_current_line()

io.stdout:write(vim.json.encode(seen))
